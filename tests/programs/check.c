/* What each program of tests/suites/packages/programs does with memory of its own. */
#include "check.h"

#include <pindown.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static pindown *context;
static uint64_t registrations;
static double longest;

static int on_register(void *user, void *address, size_t length, uint32_t access, pindown_keys *keys)
{
    (void)user, (void)address, (void)length, (void)access;
    keys->rkey = ++registrations;
    return 0;
}

static int on_deregister(void *user, const pindown_keys *keys)
{
    (void)user, (void)keys;
    return 0;
}

/* The calling thread's, which a busy machine does not stretch. */
static double seconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static uint64_t key_of(void *address, size_t length)
{
    static const pindown_registrar counting = {.register_range = on_register, .deregister_range = on_deregister};
    pindown_lease lease;
    double start = seconds();
    if ((!context && pindown_open(NULL, &counting, &context)) ||
        pindown_pin(context, address, length, PINDOWN_REMOTE_WRITE, &lease)) {
        puts(pindown_last_error());
        exit(1);
    }
    double taken = seconds() - start;
    longest = taken > longest ? taken : longest;
    pindown_unpin(context, &lease);
    return lease.keys.rkey;
}

static int renewed, stale, hits;

void use(void *address, size_t length)
{
    /* Each page that was ever pinned holds ones, so a page of zeros is new. */
    static const char zeros[4096];
    int is_new = !memcmp((void *)(((uintptr_t)address + length / 2) & -sizeof zeros), zeros, sizeof zeros);
    memset(address, 1, length);
    uint64_t newest = registrations, key = key_of(address, length);
    renewed += is_new;
    stale += is_new && key <= newest;
    hits = key_of(address, length) == key ? hits + 1 : 0;
}

int has_hit(void) { return hits > 0; }

void finish(void)
{
    char fallbacks[1000];
    pindown_statistics statistics;
    pindown_get_statistics(context, 0, &statistics, sizeof statistics);
    pindown_fallbacks(context, fallbacks, sizeof fallbacks);
    printf("%d of %d new buffers were stale; monitor %s, %s; the longest call took %.1f ms; %s\n", stale, renewed,
           statistics.monitor, hits >= 10 ? "cached" : "not cached", longest * 1e3, fallbacks);
    fflush(stdout);
    if (stale || renewed < 10)
        exit(1);
}
