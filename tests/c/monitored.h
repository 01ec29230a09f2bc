/* What the clients that run beside other libraries check. */
#include "check.h"

/* A buffer stays cached, and is registered afresh once it has been replaced. */
static void is_monitored(pindown *context)
{
    char *buffer = fresh(NULL);
    uint64_t keys[3];
    for (int use = 0; use < 3; use++) {
        pindown_lease lease;
        CHECK(!pindown_pin(context, use == 2 ? fresh(buffer) : buffer, LENGTH, 0, &lease));
        keys[use] = lease.keys.lkey;
        pindown_unpin(context, &lease);
    }
    CHECK(keys[0] == keys[1] && keys[1] != keys[2] && !munmap(buffer, LENGTH));
}

static int has_monitor(pindown *context, const char *name)
{
    pindown_statistics statistics;
    CHECK(!pindown_get_statistics(context, 0, &statistics, sizeof statistics));
    return !strcmp(statistics.monitor, name);
}
