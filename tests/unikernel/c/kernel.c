/* A kernel in C that caches its registrations. It boots as the one in Rust does. */
#include "cache.h"

enum { PAGE = 4096, REMOTE_WRITE = 4 };
static uint32_t made, ended;

/* QEMU ends with twice the status and one more. */
static _Noreturn void leave(uint8_t status)
{
    for (;;)
        __asm__ volatile("outb %0, $0xF4" : : "a"(status));
}

_Noreturn void kernel_panic(void) { leave(1); }

static void check(bool holds)
{
    if (!holds)
        kernel_panic();
}

uint32_t card_register(uintptr_t start, size_t length, uint32_t access)
{
    check(start % PAGE == 0 && length % PAGE == 0 && access & REMOTE_WRITE);
    return ++made;
}

void card_deregister(uint32_t key) { check(key <= made && ++ended <= made); }

static uint32_t key_of(const char *buffer)
{
    cache_lease lease;
    uint32_t key;
    check(cache_pin(buffer, 100, REMOTE_WRITE, &lease, &key));
    cache_unpin(&lease);
    return key;
}

int main(void)
{
    const char *buffer = (char *)(64 << 20);
    cache_lease held;
    uint32_t key;
    check(cache_start() && cache_pin(buffer, 100, REMOTE_WRITE, &held, &key) && key_of(buffer) == key);
    cache_invalidate(buffer, PAGE);
    check(key_of(buffer) != key && !cache_reclaim(buffer, PAGE));
    cache_unpin(&held);
    check(cache_reclaim(buffer, PAGE) && ended == 1);
    for (int index = 1; index < 100; index++)
        key_of(buffer + 2 * index * PAGE);
    check(made - ended == 32);
    leave(21);
}
