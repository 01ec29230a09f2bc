/* The workload `send`: whole messages through io_uring, whose fixed buffers really pin memory.
 * It is built with PINDOWN, with UCX, or with neither, which registers for each message. */
#include "bench.h"

#include <fcntl.h>
#include <liburing.h>

enum { SLOTS = 1024, BUFFERS = 64, OPS = 1000, INBOX = 0 };

static struct io_uring ring;
static int free_slots[SLOTS], free_count, pipe_ends[2];
static char *buffers[BUFFERS], *inbox;

static int register_slot(void *address, size_t length)
{
    struct iovec range = {address, length};
    REQUIRE(free_count > 0 && io_uring_register_buffers_update_tag(&ring, free_slots[--free_count], &range, NULL, 1) == 1);
    return free_slots[free_count];
}

static void deregister_slot(int slot)
{
    struct iovec none = {0};
    REQUIRE(io_uring_register_buffers_update_tag(&ring, slot, &none, NULL, 1) == 1);
    free_slots[free_count++] = slot;
}

#if defined(PINDOWN)
#include <pindown.h>

static pindown *cache;
static pindown_lease lease;

static int on_register(void *user, void *address, size_t length, uint32_t access, pindown_keys *keys)
{
    keys->lkey = register_slot(address, length);
    return 0;
}

static int on_deregister(void *user, const pindown_keys *keys) { return deregister_slot(keys->lkey), 0; }

static void cache_open(void)
{
    static const pindown_registrar registrar = {NULL, on_register, on_deregister};
    REQUIRE(pindown_open(NULL, &registrar, &cache) == 0);
}

static int cache_get(void *address)
{
    REQUIRE(pindown_pin(cache, address, parameter, 0, &lease) == 0);
    return lease.keys.lkey;
}

static void cache_put(int slot) { pindown_unpin(cache, &lease); }

#elif defined(UCX)
#include <ucm/api/ucm.h>
#include <ucs/memory/rcache.h>

static ucs_rcache_t *cache;
static ucs_rcache_region_t *held;

static int *slot_of(ucs_rcache_region_t *region) { return (int *)(region + 1); }

static ucs_status_t on_register(void *context, ucs_rcache_t *owner, void *arg, ucs_rcache_region_t *region, uint16_t flags)
{
    *slot_of(region) = register_slot((void *)region->super.start, region->super.end - region->super.start);
    return UCS_OK;
}

static void on_deregister(void *context, ucs_rcache_t *owner, ucs_rcache_region_t *region) { deregister_slot(*slot_of(region)); }
static void on_merge(void *context, ucs_rcache_t *owner, void *arg, ucs_rcache_region_t *region) {}
static void on_dump(void *context, ucs_rcache_t *owner, ucs_rcache_region_t *region, char *text, size_t capacity) { text[0] = '\0'; }

static void cache_open(void)
{
    static ucs_rcache_ops_t ops = {.mem_reg = on_register, .mem_dereg = on_deregister, .merge = on_merge, .dump_region = on_dump};
    ucs_rcache_params_t params = {
        .region_struct_size = sizeof *held + sizeof(int), .ucm_events = UCM_EVENT_VM_UNMAPPED, .ucm_event_priority = 1000,
        .ops = &ops, .max_regions = (unsigned long)-1, .max_size = SIZE_MAX, .max_unreleased = SIZE_MAX};
    REQUIRE(ucs_rcache_create(&params, "bench", NULL, &cache) == UCS_OK);
}

static int cache_get(void *address)
{
    REQUIRE(ucs_rcache_get(cache, address, parameter, 4096, PROT_READ | PROT_WRITE, NULL, &held) == UCS_OK);
    return *slot_of(held);
}

static void cache_put(int slot) { ucs_rcache_region_put(cache, held); }

#else
static void cache_open(void) {}
static int cache_get(void *address) { return register_slot(address, parameter); }
static void cache_put(int slot) { deregister_slot(slot); }
#endif

static void complete(void)
{
    struct io_uring_cqe *done;
    REQUIRE(io_uring_submit_and_wait(&ring, 1) == 1 && io_uring_peek_cqe(&ring, &done) == 0 && done->res == (int)parameter);
    io_uring_cqe_seen(&ring, done);
}

static struct sample send_messages(void)
{
    static uint64_t state = SEED;
    struct sample s = sample_begin();
    for (size_t i = 0; i < OPS; i++) {
        uint64_t r = next_random(&state);
        char **buffer = &buffers[below(r, BUFFERS)];
        if (!*buffer || i % 100 == 0) {
            free(*buffer);
            REQUIRE((*buffer = malloc(parameter)));
        }
        memcpy(*buffer + parameter - sizeof r, &r, sizeof r);
        int slot = cache_get(*buffer);
        io_uring_prep_write_fixed(io_uring_get_sqe(&ring), pipe_ends[1], *buffer, parameter, 0, slot);
        complete();
        cache_put(slot);
        io_uring_prep_read_fixed(io_uring_get_sqe(&ring), pipe_ends[0], inbox, parameter, 0, INBOX);
        complete();
        REQUIRE(memcmp(inbox + parameter - sizeof r, &r, sizeof r) == 0);
    }
    return sample_end(s);
}

int main(int argc, char **argv)
{
    bench_init(argc, argv);
    REQUIRE(io_uring_queue_init(2, &ring, 0) == 0 && io_uring_register_buffers_sparse(&ring, SLOTS) == 0);
    REQUIRE(pipe(pipe_ends) == 0 && fcntl(pipe_ends[1], F_SETPIPE_SZ, MIB) >= (int)parameter);
    while (free_count < SLOTS)
        free_slots[free_count] = SLOTS - 1 - free_count, free_count++;
    REQUIRE((inbox = malloc(parameter)) && register_slot(inbox, parameter) == INBOX);
    cache_open();
    pin(0);
    measure(send_messages, OPS);
    _exit(0);
}
