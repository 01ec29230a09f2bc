/* The whole C API, as C99 and as C++17. */
#include "check.h"

#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#define SAYS(words) (strstr(pindown_last_error(), words) != NULL)

static pindown *context;
static pindown_lease leases[10000];
static char logged[256];

static void keep_log(void *user, const char *message) { snprintf((char *)user, sizeof logged, "%s", message); }

static pindown_statistics counters(void)
{
    pindown_statistics seen;
    CHECK(!pindown_get_statistics(context, 0, &seen, sizeof seen));
    return seen;
}

static void settings(void)
{
    CHECK(!pindown_set_log(keep_log, logged) && pindown_set_log(keep_log, logged) == EBUSY);
    CHECK(pindown_open("max_byte=1", &counting, &context) == EINVAL && !context && SAYS("max_bytes"));
    CHECK(pindown_open("\xff", &counting, &context) == EINVAL && SAYS("UTF-8"));
    CHECK(pindown_open("config=/dev/null/x", &counting, &context) == ENOTDIR);
    setenv("PINDOWN_MAX_BYTES", "1m", 1);
    const char *texts[] = {"mpool_disable_sbrk=0", "max_bytes=2m", "Environment=off"};
    for (uint64_t index = 0; index < 3; index++) {
        CHECK(!pindown_open(texts[index], &counting, &context));
        CHECK((counters().max_bytes == (index + 1) << 20) == (index < 2) && !pindown_close(context));
    }
    unsetenv("PINDOWN_MAX_BYTES");
    CHECK(strstr(logged, "deprecated") && pindown_version()[1] == '.');

    char text[8];
    CHECK(!pindown_open("allocator=nope", NULL, &context));
    CHECK(pindown_fallbacks(context, text, sizeof text) == ERANGE && strlen(text) == 7);
    CHECK(!pindown_close(context));
}

static void *pin_all(void *buffer)
{
    for (size_t index = 0; index < sizeof leases / sizeof *leases; index++)
        CHECK(!pindown_pin(context, buffer, 1, 0, &leases[index]));
    CHECK(pindown_last_error()[0] == 0);
    return NULL;
}

static void cache(void)
{
    char *buffer = fresh(NULL);
    pindown_lease lease, copy, other;
    CHECK(!pindown_open("monitor=manual,max_regions=2", &counting, &context));
    CHECK(pindown_lookup(context, buffer, 1, 0, &lease) == ENOENT);
    pindown_unpin(context, &lease);
    CHECK(!pindown_pin(context, buffer + 1, 1, 0, &lease) && lease.region_start == buffer);
    CHECK(lease.keys.handle == buffer && pindown_close(context) == EBUSY);
    pindown_unpin(context, &lease);

    /* A stale copy must not release the lease that has its slot now. */
    for (int round = 0; round < 20; round++) {
        CHECK(!pindown_pin(context, buffer, 1, 0, &lease));
        copy = lease;
        pindown_unpin(context, &lease);
        for (int between = 0; between < round; between++) {
            CHECK(!pindown_pin(context, buffer, 1, 0, &other));
            pindown_unpin(context, &other);
        }
        CHECK(!pindown_pin(context, buffer, 1, 0, &other));
        pindown_unpin(context, &lease);
        pindown_unpin(context, &copy);
        CHECK(strstr(logged, "unpin each once") && !SAYS("unpin") && pindown_close(context) == EBUSY);
        pindown_unpin(context, &other);
    }

    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, pin_all, buffer) && !pthread_join(thread, NULL));
    CHECK(pindown_revoke(context, buffer, 1) == EBUSY);
    for (size_t index = 0; index < sizeof leases / sizeof *leases; index++) {
        CHECK(counters().regions == 1);
        pindown_unpin(context, &leases[index]);
    }
    CHECK(counters().regions == 0);

    CHECK(!pindown_pin_persistent(context, buffer, 1, 0, &lease));
    CHECK(!pindown_pin_uncached(context, buffer, 1, 0, &other) && other.keys.lkey != lease.keys.lkey);
    CHECK(pindown_pin(context, buffer, 1, PINDOWN_ATOMIC, &copy) == EAGAIN && SAYS("max_regions"));
    pindown_unpin(context, &lease);
    pindown_unpin(context, &other);
    CHECK(!pindown_invalidate(context, buffer, 1) && !pindown_collect(context) && counters().regions == 0);

    pindown_buffer batch[] = {{buffer, 1, 0}, {buffer, 0, 0}};
    CHECK(pindown_pin_batch(context, batch, 2, leases) == EINVAL && !pindown_flush(context));
    refusal = EIO;
    CHECK(pindown_pin_batch(context, batch, 1, leases) == EIO);
    refusal = 0;
    CHECK(!pindown_pin_batch(context, batch, 1, leases));

    int status = 0;
    if (fork() == 0) {
        pindown_unpin(context, leases);
        _exit(pindown_pin(context, buffer, 1, 0, &lease) != ECHILD || pindown_close(context));
    }
    CHECK(wait(&status) > 0 && status == 0);
    pindown_unpin(context, leases);

    /* A caller from an earlier release, and one from a later. */
    uint64_t words[64];
    memset(words, 0xFF, sizeof words);
    CHECK(!pindown_get_statistics(context, 0, (pindown_statistics *)words, 8));
    CHECK(words[0] == counters().hits && words[1] == UINT64_MAX);
    CHECK(!pindown_get_statistics(context, 0, (pindown_statistics *)words, sizeof words) && !words[63]);
    CHECK(!pindown_close(context) && registered == deregistered);
}

static int invalidating(void *user, const pindown_keys *keys)
{
    CHECK(!pindown_invalidate(context, keys->handle, 1));
    return counting.deregister_range(user, keys);
}

/* What outlasts a context, and what runs while it closes. */
static void closing(void)
{
    char *buffer = fresh(NULL);
    pindown_registrar registrar = counting;
    pindown_lease lease, stale;
    void *block;
    registrar.deregister_range = invalidating;
    memset(&stale, 0, sizeof stale);
    for (int round = 0; round < 20; round++) {
        CHECK(!pindown_open("monitor=manual", &registrar, &context));
        CHECK(!pindown_allocate(context, 1, NULL, &block) && !pindown_pin(context, buffer, 1, 0, &lease));
        pindown_unpin(context, &stale);
        CHECK(pindown_close(context) == EBUSY);
        stale = lease;
        pindown_unpin(context, &lease);
        CHECK(!pindown_close(context) && registered == deregistered);
    }
}

static void nulls(void)
{
    pindown_lease lease;
    pindown_registrar empty = {NULL, NULL, NULL};
    pindown_symmetric *heap;
    void *block;
    uint64_t offset;
    CHECK(pindown_open(NULL, NULL, NULL) == EINVAL && pindown_open(NULL, &empty, &context) == EINVAL);
    CHECK(pindown_open_verbs(NULL, NULL, &context) && pindown_open_rails(NULL, NULL, 1, 8, &context));
    CHECK(!pindown_open("monitor=none", &counting, &context));
    CHECK(pindown_pin(NULL, &lease, 1, 0, &lease) == EINVAL && SAYS("null"));
    CHECK(pindown_pin(context, &lease, 1, 0, NULL) && pindown_pin(context, &lease, 1, 32, &lease));
    pindown_unpin(NULL, &lease);
    pindown_unpin(context, NULL);
    CHECK(pindown_invalidate(NULL, NULL, 0) && pindown_flush(NULL) && pindown_trim(NULL));
    CHECK(pindown_get_statistics(context, 0, NULL, 8) && pindown_fallbacks(context, NULL, 8));
    CHECK(pindown_pin_batch(context, NULL, 1, NULL) && pindown_pool_allocate(NULL, 1, 0, &block));
    CHECK(pindown_shared_allocate(NULL, 1, 0, &offset) && pindown_symmetric_barrier(NULL));
    CHECK(pindown_symmetric_open(NULL, NULL, 40, &heap) && pindown_transfer_complete(NULL, 0));
    CHECK(!pindown_free(context, NULL) && !pindown_close(context) && !pindown_close(NULL));
    CHECK(!pindown_shared_close(NULL) && !pindown_symmetric_close(NULL) && !pindown_transfer_end(NULL));
}

static void pools(void)
{
    pindown_pool *pool;
    pindown_allocation found;
    pindown_lease lease;
    void *block, *other;
    CHECK(!pindown_open("monitor=none,check_leases=on", &counting, &context));
    CHECK(pindown_allocate(context, 1, "colour=red", &block) == EINVAL && SAYS("numa_node"));
    CHECK(!pindown_get_pool(context, "access=remote_write,alignment=4k", &pool));
    CHECK(!pindown_pool_allocate(pool, 10, 0, &block) && !pindown_allocate(context, 0, NULL, &other));
    strcpy((char *)block, "kept");
    CHECK(!pindown_pool_reallocate(pool, block, 100000, 0, &block) && !strcmp((char *)block, "kept"));
    CHECK(!pindown_find(context, (char *)block + 99999, &found, sizeof found) && found.base == block);
    CHECK(!pindown_pin(context, block, 10, PINDOWN_REMOTE_WRITE, &lease) && (uintptr_t)block % 4096 == 0);
    CHECK(lease.keys.rkey == found.keys[0].rkey && pindown_free(context, block) == EBUSY);
    pindown_unpin(context, &lease);
    CHECK(!pindown_free(context, block) && pindown_free(context, block) == EINVAL);

    pindown_shared *first, *second;
    pindown_shared_statistics seen;
    char name[32], descriptor[PINDOWN_DESCRIPTOR_SIZE];
    uint64_t offset, root;
    snprintf(name, sizeof name, "api-%d", (int)getpid());
    CHECK(!pindown_shared_open("shared_size=1m", name, &first) && pindown_shared_create(NULL, name, &second) == EBUSY);
    CHECK(!pindown_shared_descriptor(first, descriptor, sizeof descriptor));
    CHECK(pindown_shared_attach(NULL, descriptor + 2, &second) == EBADMSG);
    CHECK(!pindown_shared_attach(NULL, descriptor, &second) && !pindown_shared_remove(first));
    CHECK(!pindown_shared_allocate(first, 10, 0, &offset) && !pindown_shared_address(first, offset, 10, &block));
    strcpy((char *)block, "shared");
    CHECK(!pindown_shared_reallocate(first, offset, 9000, 4096, &offset));
    CHECK(!pindown_shared_publish_root(first, "r", offset, &root) && !pindown_shared_root(second, "r", &root));
    CHECK(!pindown_shared_address(second, root, 10, &block) && !strcmp((char *)block, "shared"));
    CHECK(!pindown_shared_offset_of(second, block, &root) && root == offset);
    CHECK(!pindown_shared_register(second, context, PINDOWN_REMOTE_READ));
    CHECK(!pindown_lookup(context, block, 10, PINDOWN_REMOTE_READ, &lease));
    pindown_unpin(context, &lease);
    CHECK(!pindown_shared_remove_root(second, "r") && !pindown_shared_free(second, root));
    CHECK(!pindown_shared_get_statistics(first, &seen, sizeof seen) && seen.capacity && !seen.blocks);
    CHECK(pindown_close(context) == EBUSY);
    CHECK(!pindown_shared_close(first) && !pindown_shared_close(second));

    pindown_symmetric *heap;
    pindown_symmetric_info info;
    pindown_target target;
    CHECK(pindown_symmetric_open_pmix(NULL, &heap) == ENOTSUP);
    CHECK(pindown_symmetric_open_node("symmetric_size=x", 0, 0, &heap) == EINVAL && SAYS("symmetric_size"));
    CHECK(!pindown_symmetric_open_node("symmetric_size=1m,symmetric_backend=mmap", 0, 0, &heap));
    CHECK(!pindown_symmetric_register(heap, context) && !pindown_symmetric_get_info(heap, &info, sizeof info));
    CHECK(!pindown_symmetric_allocate(heap, 8, 0, &block) && !pindown_symmetric_put(heap, block, "put", 4, 0));
    CHECK(!pindown_symmetric_reallocate(heap, block, 9999, 0, &block));
    CHECK(!pindown_symmetric_get(heap, name, block, 4, 0) && !strcmp(name, "put"));
    CHECK(!pindown_symmetric_translate(heap, block, 8, 0, &target, sizeof target) && target.local == block);
    CHECK(target.rails == 1 && target.rkeys[0] == info.keys[0].rkey && info.length == 1 << 20);
    CHECK(pindown_symmetric_translate(heap, block, 8, 1, &target, sizeof target) == EINVAL);
    CHECK(!pindown_symmetric_free(heap, block) && !pindown_symmetric_close(heap));
    CHECK(!pindown_trim(context) && counters().regions == 1);
    CHECK(!pindown_close(context) && registered == deregistered);
}

static void rails(void)
{
    pindown_rail three[3];
    pindown_transfer *transfer;
    pindown_piece pieces[5];
    pindown_lease lease;
    char *buffer = fresh(NULL);
    memset(three, 0, sizeof three);
    three[0].registrar = three[1].registrar = &counting;
    three[0].bandwidth = 200, three[1].bandwidth = three[2].bandwidth = 100;
    const char *text = "monitor=manual,leave_pinned=off,fragment_size=4k,min_pipeline_size=0";
    CHECK(pindown_open_rails(text, three, 3, 8, &context) == EINVAL);
    three[2].reserved = 1;
    CHECK(pindown_open_rails(text, three, 3, sizeof *three, &context) == EINVAL && SAYS("reserved"));
    three[2].reserved = 0;
    CHECK(!pindown_open_rails(text, three, 3, sizeof *three, &context));
    CHECK(pindown_choose_rails(context, buffer, LENGTH, 0, &transfer) == ERANGE);
    CHECK(pindown_pin_tightest(context, 1, buffer, 1, 0, &lease) == ENOENT);
    CHECK(!pindown_pin_fragment(context, 2, buffer, 1, 0, &lease) && !lease.region_length);

    CHECK(!pindown_route(context, buffer, LENGTH, 0, &transfer) && pindown_close(context) == EBUSY);
    for (size_t index = 0; index < 5; index++)
        CHECK(!pindown_transfer_next(transfer, &pieces[index], sizeof *pieces) && !pieces[index].length == (index == 4));
    CHECK(!pindown_transfer_complete(transfer, pieces[2].offset));
    CHECK(pindown_transfer_end(transfer) == pieces[2].length && registered == deregistered);

    CHECK(!pindown_pin_on(context, 0, buffer, 60000, 0, &lease));
    CHECK(!pindown_pipeline(context, buffer, 60000, 0, &transfer));
    CHECK(!pindown_transfer_next(transfer, pieces, sizeof *pieces) && pieces->length < 60000);
    CHECK(pindown_transfer_end(transfer) == 0);
    struct ibv_pd *domain;
    CHECK(pindown_protection_domain(context, 0, &domain) == ENOENT);
    CHECK(!pindown_route(context, buffer, 60000, 0, &transfer));
    for (size_t index = 0; index < 3; index++)
        CHECK(!pindown_transfer_next(transfer, &pieces[index], sizeof *pieces));
    CHECK(pieces[0].length == 40000 && pieces[0].keys.lkey == lease.keys.lkey && !pieces[2].length);
    CHECK(pieces[1].rail == 2 && !pieces[1].has_keys && !pindown_transfer_complete(transfer, 40000));
    CHECK(pindown_transfer_complete(transfer, 40000) == EINVAL && pindown_transfer_end(transfer) == 20000);
    pindown_unpin(context, &lease);
    CHECK(!pindown_close(context) && registered == deregistered);
}

static int on_dmabuf(void *user, int descriptor, uint64_t offset, size_t length, uint64_t address,
                     uint32_t access, pindown_keys *keys)
{
    CHECK(descriptor == 7 && offset == LENGTH && address == 2 * LENGTH && length == LENGTH);
    return on_register(user, NULL, length, access, keys);
}

static void devices(void)
{
    pindown_device two[2];
    pindown_lease lease;
    char *buffer = fresh(NULL);
    memset(two, 0, sizeof two);
    two[0].registrar = two[1].registrar = counting;
    two[0].max_regions = 3, two[0].max_region_bytes = LENGTH / 2, two[1].register_dmabuf = on_dmabuf;
    pindown_rail rails[2];
    memset(rails, 0, sizeof rails);
    rails[0].device = &two[0], rails[1].device = &two[1];
    CHECK(pindown_open_rails(NULL, rails, 2, sizeof *rails, &context) == EINVAL && SAYS("sizeof"));
    rails[0].device_size = rails[1].device_size = sizeof *two;
    CHECK(!pindown_open_rails("monitor=manual", rails, 2, sizeof *rails, &context));
    pindown_statistics seen;
    CHECK(!pindown_get_statistics(context, 0, &seen, sizeof seen) && seen.max_regions == 3);
    CHECK(pindown_pin(context, buffer, LENGTH, 0, &lease) == ENOMEM);
    CHECK(pindown_pin_dmabuf(context, 0, 7, 0, 0, 1, 0, &lease) == ENOTSUP && SAYS("dma-buf"));
    CHECK(pindown_pin_dmabuf(context, 1, -1, 0, 0, 1, 0, &lease) == EINVAL);
    CHECK(pindown_pin_dmabuf(context, 2, 7, 0, 0, 1, 0, &lease) == EINVAL);
    CHECK(!pindown_pin_dmabuf(context, 1, 7, LENGTH + 9, 2 * LENGTH + 9, LENGTH - 9, 0, &lease));
    CHECK(lease.keys.rkey == registered && registered == deregistered + 1);
    pindown_unpin(context, &lease);
    CHECK(registered == deregistered && !pindown_close(context));
}

static void regions(void)
{
    pindown_region first, second;
    pindown_rail rail;
    size_t number;
    void *block;
    char *buffer = fresh(NULL);
    CHECK(!pindown_open("monitor=manual", &counting, &context));
    CHECK(!pindown_allocate(context, 64, NULL, &block));
    memset(&rail, 0, sizeof rail);
    rail.registrar = &counting, rail.is_zero_based = 1;
    CHECK(!pindown_add_rail(context, &rail, sizeof rail, &number) && number == 1);
    CHECK(!pindown_region_get(context, 1, block, 64, 0, PINDOWN_LOOKUP, &first) && first.keys.rkey == registered);
    CHECK(!pindown_region_put(context, first.id) && !pindown_free(context, block));

    CHECK(pindown_region_get(context, 1, buffer, LENGTH, 0, PINDOWN_LOOKUP, &first) == ENOENT);
    CHECK(pindown_region_get(context, 2, buffer, LENGTH, 0, PINDOWN_PIN, &first) == EINVAL && SAYS("rail"));
    CHECK(pindown_region_get(context, 1, buffer, LENGTH, 0, 4, &first) == EINVAL && !first.id);
    CHECK(!pindown_region_get(context, 1, buffer, LENGTH, 0, PINDOWN_PIN, &first));
    CHECK(!pindown_region_get(context, 1, buffer + 9, 1, 0, PINDOWN_PIN, &second));
    CHECK(first.id == second.id && second.start == buffer && second.length == LENGTH);
    CHECK(!pindown_region_put(context, first.id));
    CHECK(pindown_evict(context, 1) == ENOENT && pindown_close(context) == EBUSY);
    CHECK(!pindown_region_put(context, first.id));
    CHECK(pindown_region_put(context, first.id) == EINVAL && pindown_region_put(context, 0) == EINVAL);
    uint64_t before = deregistered;
    CHECK(pindown_evict(context, 0) == ENOENT && !pindown_evict(context, 1) && deregistered == before + 1);

    /* Each piece says what a peer calls it. */
    pindown_transfer *transfer;
    pindown_piece piece;
    CHECK(!pindown_route(context, buffer + 9, LENGTH - 9, 0, &transfer));
    for (int count = 0; count < 2; count++) {
        CHECK(!pindown_transfer_next(transfer, &piece, sizeof piece) && piece.length);
        CHECK(piece.remote_address == (piece.rail ? 0 : (uintptr_t)buffer) + 9 + piece.offset);
    }
    pindown_transfer_end(transfer);
    CHECK(!pindown_close(context) && registered == deregistered);
}

static void registrations(void)
{
    pindown_device device;
    pindown_rail two[2];
    pindown_registration *registration;
    pindown_memory_region list[1];
    size_t count;
    char *buffer = fresh(NULL);
    memset(&device, 0, sizeof device), memset(two, 0, sizeof two);
    device.registrar = counting, device.max_region_bytes = 4096;
    two[0].device = two[1].device = &device, two[0].device_size = two[1].device_size = sizeof device;
    CHECK(!pindown_open_rails(NULL, two, 2, sizeof *two, &context));
    CHECK(pindown_register(context, buffer, LENGTH, pindown_access_from_verbs(1u << 30), &registration) == EINVAL);
    CHECK(pindown_access_to_verbs(PINDOWN_REMOTE_READ) == 4 && pindown_access_from_verbs(4) == PINDOWN_REMOTE_READ);
    CHECK(!pindown_register(context, buffer, LENGTH, PINDOWN_REMOTE_READ, &registration));
    CHECK(!pindown_registration_regions(registration, list, 1, &count) && count == 2 * LENGTH / 4096);
    CHECK(list[0].rail == 0 && list[0].start == buffer && list[0].length == 4096 && pindown_close(context) == EBUSY);
    CHECK(!pindown_deregister(registration) && !pindown_deregister(NULL) && counters().regions == 0);
    CHECK(!pindown_close(context));
}

static void owners(void)
{
    char name[32];
    pindown_shared *leaving, *staying;
    pindown_shared_block block;
    uint64_t taken, left;
    uint32_t from, to;
    size_t count;
    snprintf(name, sizeof name, "owners-%d", (int)getpid());
    CHECK(!pindown_shared_open("shared_size=1m", name, &leaving) && !pindown_shared_open("shared_size=1m", name, &staying));
    CHECK(!pindown_shared_allocate(leaving, 4096, 0, &taken) && !pindown_shared_allocate(leaving, 8192, 0, &left));
    CHECK(!pindown_shared_owner(leaving, &from) && !pindown_shared_owner(staying, &to) && !pindown_shared_close(leaving));
    CHECK(!pindown_shared_transfer(staying, taken, from, to) && pindown_shared_transfer(staying, taken, from, to) == ENOENT);
    CHECK(!pindown_shared_free_abandoned(staying, 0, &count) && count == 8192);
    CHECK(!pindown_shared_blocks(staying, &block, 1, &count) && count == 1 && block.offset == taken && block.owner == to);
    CHECK(!pindown_shared_close(staying));
}

int main(void)
{
    settings();
    cache();
    closing();
    nulls();
    pools();
    rails();
    devices();
    regions();
    registrations();
    owners();
    return 0;
}
