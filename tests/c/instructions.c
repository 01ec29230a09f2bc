/* Counts the instructions of a pin and its unpin under the default monitor, by stepping through them on
 * x86-64. Unlike a time, the count is the same in every run. The loop round the calls is counted too. */
#include "check.h"

#include <signal.h>

enum { PAGE = 4096, CACHED = 1024, ACCESS = PINDOWN_LOCAL_WRITE | PINDOWN_REMOTE_WRITE };
static pindown *context;
static char *memory;
static volatile long steps;

static void on_step(int signal) { (void)signal, steps++; }

static inline __attribute__((always_inline)) void use(size_t buffer)
{
    pindown_lease lease;
    CHECK(!pindown_pin(context, memory + buffer * 2 * PAGE, PAGE, ACCESS, &lease));
    pindown_unpin(context, &lease);
}

static void hit(size_t turn) { use(turn % 16); }
static void miss(size_t turn) { use(turn % (4 * CACHED)); }
static void miss_descending(size_t turn) { use(4 * CACHED - 1 - turn % (4 * CACHED)); }

static void hit_in_flight(size_t turn)
{
    static pindown_lease leases[1000];
    pindown_unpin(context, &leases[turn % 1000]);
    CHECK(!pindown_pin(context, memory + turn % 16 * 2 * PAGE, PAGE, ACCESS, &leases[turn % 1000]));
}

/* Each limit is about 3% above the count. Lower it with each gain. */
static const struct row {
    const char *name;
    void (*operation)(size_t turn);
    size_t misses_each;
    long inlined_limit, called_limit;
} rows[] = {
    {"hit", hit, 0, 95, 154},
    {"miss with an eviction", miss, 1, 2775, 2775},
    {"miss at descending addresses", miss_descending, 1, 2830, 2830},
    {"hit with 1,000 leases in flight", hit_in_flight, 0, 139, 168},
};

static long count(const struct row *row)
{
    enum { WARM_UP = 8 * CACHED, TURNS = 64 };
    for (size_t turn = 0; turn < WARM_UP; turn++)
        row->operation(turn);
    uint64_t before = registered;
    steps = 0;
    __asm__ __volatile__("pushfq; orq $0x100, (%%rsp); popfq" ::: "memory", "cc");
    for (size_t turn = WARM_UP; turn < WARM_UP + TURNS; turn++)
        row->operation(turn);
    __asm__ __volatile__("pushfq; andq $~0x100, (%%rsp); popfq" ::: "memory", "cc");
    CHECK(steps > TURNS && registered - before == row->misses_each * TURNS);
    return steps / TURNS;
}

int main(void)
{
    int status = 0;
    CHECK(!pindown_open("environment=off,max_regions=1024", &counting, &context));
    /* At a fixed address, since the cache samples regions by theirs. */
    memory = mmap((void *)((size_t)1 << 44), 8 * CACHED * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED && signal(SIGTRAP, on_step) != SIG_ERR);
    for (const struct row *row = rows; row < rows + sizeof rows / sizeof *rows; row++) {
#ifdef PINDOWN_NO_INLINE
        const char *way = "called";
        long limit = row->called_limit;
#else
        const char *way = "inlined";
        long limit = row->inlined_limit;
#endif
        long found = count(row);
        printf("%s, %s: %ld instructions, of at most %ld%s\n", row->name, way, found, limit, found > limit ? ": FAILED" : "");
        status |= found > limit;
    }
    return status;
}
