/* The hit of pindown_hit.h against the library's. It is linked with --wrap, to count the calls that leave it. */
#include "check.h"

#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

static pindown *context;
static _Thread_local int calls;
/* The compiler cannot see what these point to, so they call the library. */
static int (*volatile library_pin)(pindown *, const void *, size_t, uint32_t, pindown_lease *) = pindown_pin;
static void (*volatile library_unpin)(pindown *, pindown_lease *) = pindown_unpin;

__typeof__(pindown_finish_pin) __real_pindown_finish_pin;
__typeof__(pindown_finish_unpin) __real_pindown_finish_unpin;

int __wrap_pindown_finish_pin(pindown *given, const void *address, size_t length, uint32_t access, pindown_lease *out, void *marked)
{
    calls++;
    return __real_pindown_finish_pin(given, address, length, access, out, marked);
}

void __wrap_pindown_finish_unpin(pindown *given, pindown_lease *lease, int is_freed)
{
    calls++;
    __real_pindown_finish_unpin(given, lease, is_freed);
}

static uint64_t key(const void *address, size_t length, uint32_t access)
{
    pindown_lease lease;
    uint64_t rkey = pindown_pin(context, address, length, access, &lease) ? 0 : lease.keys.rkey;
    pindown_unpin(context, &lease);
    return rkey;
}

/* Caches a buffer, so that the next pin of it is the shortest hit. */
static uint64_t warm(char *buffer, uint32_t access)
{
    key(buffer, LENGTH, access);
    return key(buffer, LENGTH, access);
}

static void a_hit_makes_no_call_and_gives_the_same_lease(void)
{
    pindown_lease ours, theirs;
    char *buffer = fresh(NULL);
    warm(buffer, 0);
    calls = 0;
    for (int round = 0; round < 40; round++) {
        CHECK(!pindown_pin(context, buffer + round, 1, 0, &ours) && !library_pin(context, buffer, 1, 0, &theirs));
        CHECK(!memcmp(&ours, &theirs, offsetof(pindown_lease, internal) + sizeof(uint64_t)));
        library_unpin(context, &ours);
        pindown_unpin(context, &theirs);
    }
    CHECK(calls == 0 && !pindown_flush(context));
}

static void it_serves_exactly_what_the_library_does(void)
{
    char *buffer = fresh(NULL);
    for (uint32_t has = 0; has < 32; has++) {
        for (uint32_t asked = 0; asked < 32; asked++) {
            pindown_lease lease;
            uint64_t cached = warm(buffer, has);
            int is_hit = !pindown_lookup(context, buffer, LENGTH, asked, &lease);
            library_unpin(context, &lease);
            calls = 0;
            CHECK((key(buffer, LENGTH, asked) == cached) == is_hit && (calls == 0) == is_hit && !pindown_flush(context));
        }
    }
    CHECK(!key(buffer, LENGTH, 32));
    const struct { size_t offset, length; int is_inside; } ranges[] = {
        {0, LENGTH - 4096, 1}, {LENGTH - 4097, 1, 1}, {1, LENGTH - 4096, 0}, {0, 0, 0}, {1, SIZE_MAX, 0}};
    for (size_t index = 0; index < sizeof ranges / sizeof *ranges; index++) {
        key(buffer, LENGTH - 4096, 0);
        uint64_t cached = key(buffer, LENGTH - 4096, 0);
        CHECK((key(buffer + ranges[index].offset, ranges[index].length, 0) == cached) == ranges[index].is_inside);
        CHECK(!pindown_flush(context));
    }
}

static void releases_end_it(void)
{
    pindown_lease lease, copy;
    char *buffer = fresh(NULL);
    uint64_t old = warm(buffer, 0);
    CHECK(!pindown_pin(context, buffer, LENGTH, 0, &lease) && key(fresh(buffer), LENGTH, 0) != old);
    CHECK(registered == deregistered + 2);
    copy = lease;
    pindown_unpin(context, &lease);
    CHECK(registered == deregistered + 1);

    /* A second release must not free the slot's next lease. */
    warm(buffer, 0);
    pindown_lease all[16];
    for (int index = 0; index < 16; index++)
        CHECK(!pindown_pin(context, buffer, 1, 0, &all[index]));
    for (int index = 0; index < 16; index++) {
        pindown_unpin(context, &copy);
        CHECK(pindown_close(context) == EBUSY);
        pindown_unpin(context, &all[index]);
    }

    int status;
    pid_t child = fork();
    if (!child)
        _exit(pindown_pin(context, buffer, 1, 0, &lease));
    CHECK(waitpid(child, &status, 0) == child && WEXITSTATUS(status) == ECHILD && !pindown_flush(context));
}

static void another_version_goes_to_the_library(void)
{
    char *buffer = fresh(NULL);
    uint64_t cached = warm(buffer, 0), *version = (uint64_t *)(void *)context;
    calls = 0;
    ++*version;
    CHECK(key(buffer, LENGTH, 0) == cached && calls == 1 && !pindown_flush(context));
    --*version;
}

enum { IN_FLIGHT = 5000 };
static pindown_lease in_flight[IN_FLIGHT];

static void *release_all(void *unused)
{
    calls = 0;
    for (int index = 0; index < IN_FLIGHT; index++)
        pindown_unpin(context, &in_flight[index * 7 % IN_FLIGHT]);
    CHECK(calls == 0);
    return unused;
}

static void it_serves_any_number_of_leases_that_another_thread_releases(void)
{
    char *buffer = fresh(NULL);
    uint64_t cached = warm(buffer, 0);
    for (int round = 0; round < 4; round++) {
        pthread_t thread;
        calls = 0;
        for (int index = 0; index < IN_FLIGHT; index++)
            CHECK(!pindown_pin(context, buffer, 1, 0, &in_flight[index]) && in_flight[index].keys.rkey == cached);
        /* There is a call each time that the slots double, and one each time that half of them have been used. */
        CHECK(calls <= (round ? 2 : 10));
        CHECK(pindown_evict(context, 0) == ENOENT);
        CHECK(!pthread_create(&thread, NULL, release_all, NULL) && !pthread_join(thread, NULL));
        warm(buffer, 0);
    }
    CHECK(!pindown_flush(context));
}

static void it_serves_one_buffer_in_both_directions(void)
{
    char *buffer = fresh(NULL);
    uint64_t read = warm(buffer, PINDOWN_REMOTE_READ), write = warm(buffer, PINDOWN_REMOTE_WRITE);
    calls = 0;
    for (int round = 0; round < 4; round++)
        CHECK(key(buffer, LENGTH, PINDOWN_REMOTE_READ) == read && key(buffer, LENGTH, PINDOWN_REMOTE_WRITE) == write);
    CHECK(read != write && calls == 0 && !pindown_flush(context));
}

enum { THREADS = 400 };
static pthread_barrier_t all_threads;

static void *hit_beside_the_others(void *buffer)
{
    uint64_t cached = warm(buffer, 0);
    pthread_barrier_wait(&all_threads);
    /* Another thread's exit releases memory, which may send one pin to the library. */
    int tries = 0;
    do {
        calls = 0;
        CHECK(key(buffer, LENGTH, 0) == cached && ++tries < 100000);
    } while (calls);
    return NULL;
}

/* With so many, some share a hash. Those that end first leave gaps in the others' searches. */
static void it_serves_every_thread_wherever_its_stack_lies(void)
{
    static pthread_t threads[THREADS];
    char *buffer = fresh(NULL);
    warm(buffer, 0);
    for (int is_regular = 0; is_regular < 2; is_regular++) {
        pthread_attr_t attributes;
        CHECK(!pthread_attr_init(&attributes) && !pthread_barrier_init(&all_threads, NULL, THREADS));
        for (int index = 0; index < THREADS; index++) {
            CHECK(!pthread_attr_setstacksize(&attributes, is_regular ? 16 << 20 : (size_t)(64 + rand() % 999) << 12));
            CHECK(!pthread_create(&threads[index], &attributes, hit_beside_the_others, buffer));
        }
        for (int index = 0; index < THREADS; index++)
            CHECK(!pthread_join(threads[index], NULL));
    }
    CHECK(!pindown_flush(context));
}

/* Each region's handle points to whether it is still registered. */
static char is_live[1 << 20];
static size_t made;
static int is_over;

static int begin(void *user, void *address, size_t length, uint32_t access, pindown_keys *keys)
{
    (void)user, (void)address, (void)length, (void)access;
    keys->handle = &is_live[__atomic_fetch_add(&made, 1, __ATOMIC_RELAXED) % sizeof is_live];
    __atomic_store_n((char *)keys->handle, 1, __ATOMIC_RELAXED);
    return 0;
}

static int end(void *user, const pindown_keys *keys)
{
    (void)user;
    CHECK(__atomic_exchange_n((char *)keys->handle, 0, __ATOMIC_RELAXED));
    return 0;
}

static void *hit_until_over(void *buffer)
{
    pindown_lease lease;
    while (!__atomic_load_n(&is_over, __ATOMIC_RELAXED)) {
        CHECK(!pindown_pin(context, buffer, 1, 0, &lease));
        for (int look = 0; look < 50; look++)
            CHECK(__atomic_load_n((char *)lease.keys.handle, __ATOMIC_RELAXED));
        pindown_unpin(context, &lease);
    }
    return NULL;
}

static void no_key_ends_under_a_lease(void)
{
    const pindown_registrar registrar = {NULL, begin, end};
    char *buffer = fresh(NULL);
    pthread_t thread;
    CHECK(!pindown_open("monitor=manual", &registrar, &context) && !pthread_create(&thread, NULL, hit_until_over, buffer));
    for (int round = 0; round < 20000; round++) {
        key(buffer, 1, 0);
        round % 2 ? (void)pindown_evict(context, 0) : (void)pindown_revoke(context, buffer, 1);
    }
    __atomic_store_n(&is_over, 1, __ATOMIC_RELAXED);
    CHECK(!pthread_join(thread, NULL) && !pindown_close(context) && !memchr(is_live, 1, sizeof is_live));
}

int main(void)
{
    CHECK(!pindown_open(NULL, &counting, &context));
    a_hit_makes_no_call_and_gives_the_same_lease();
    it_serves_exactly_what_the_library_does();
    releases_end_it();
    another_version_goes_to_the_library();
    it_serves_any_number_of_leases_that_another_thread_releases();
    it_serves_one_buffer_in_both_directions();
    it_serves_every_thread_wherever_its_stack_lies();
    CHECK(!pindown_close(context) && registered == deregistered);
    no_key_ends_under_a_lease();
    return 0;
}
