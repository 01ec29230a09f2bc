/* What the C clients share: a check, and a registrar that numbers its regions. */
#include <errno.h>
#include <pindown.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define CHECK(holds)                                                       \
    do {                                                                   \
        if (!(holds)) {                                                    \
            fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #holds); \
            exit(1);                                                       \
        }                                                                  \
    } while (0)

enum { LENGTH = 1 << 16 };
static uint64_t registered, deregistered;
static int refusal;

static int on_register(void *user, void *address, size_t length, uint32_t access, pindown_keys *keys)
{
    (void)user, (void)length, (void)access;
    if (refusal)
        return refusal;
    keys->lkey = keys->rkey = ++registered;
    keys->handle = address;
    return 0;
}

static int on_deregister(void *user, const pindown_keys *keys)
{
    (void)user, (void)keys;
    deregistered++;
    return 0;
}

static const pindown_registrar counting = {NULL, on_register, on_deregister};

/* Fresh pages, in the place of those at `address` unless that is null. */
static inline char *fresh(void *address)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0);
    void *pages = mmap(address, LENGTH, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(pages != MAP_FAILED);
    return (char *)pages;
}
