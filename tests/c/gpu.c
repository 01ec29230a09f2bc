/* GPU memory, through whichever libcuda.so.1 the loader finds: the driver's, or the stand-in. The card is a
 * registrar that notes what it is given. usage: gpu [SETTINGS] */
#define _GNU_SOURCE
#include "check.h"

#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <time.h>
#include <unistd.h>

/* The library is loaded only after the context is open. The second step expands cuda.h's names. */
#define FIND(name) ((__typeof__(name) *)dlsym(cuda, #name))
#define CU(name, ...) CHECK(FIND(name)(__VA_ARGS__) == CUDA_SUCCESS)

enum { MIB = 1 << 20, CHUNK = 2 * MIB };
static void *cuda;
static pindown *context;
static int has_dmabuf, last_descriptor = -1;
static uint64_t exported, bar_regions = UINT64_MAX;

static int on_address(void *user, void *address, size_t length, uint32_t access, pindown_keys *keys)
{
    return registered - deregistered < bar_regions ? on_register(user, address, length, access, keys) : EFAULT;
}

static int on_dmabuf(void *user, int descriptor, uint64_t offset, size_t length, uint64_t address,
                     uint32_t access, pindown_keys *keys)
{
    CHECK(lseek(descriptor, 0, SEEK_END) >= (off_t)(offset + length) && address % 4096 == offset % 4096);
    int code = on_address(user, (void *)address, length, access, keys);
    exported += !code, last_descriptor = descriptor;
    return code;
}

static uint32_t rights = PINDOWN_LOCAL_WRITE;

static pindown_lease use(CUdeviceptr address, size_t length)
{
    pindown_lease lease, copy;
    if (pindown_pin(context, (void *)address, length, rights, &lease))
        fprintf(stderr, "%s\n", pindown_last_error()), exit(1);
    copy = lease;
    pindown_unpin(context, &lease);
    return copy;
}

static uint64_t key(CUdeviceptr address, size_t length) { return use(address, length).keys.rkey; }

static int is_refused(CUdeviceptr address, size_t length, const char *why)
{
    pindown_lease lease;
    return pindown_pin(context, (void *)address, length, 0, &lease) == ENOTSUP && strstr(pindown_last_error(), why);
}

static void an_allocation_is_registered_whole_once_and_past_the_budget(void)
{
    CUdeviceptr memory;
    unsigned synchronises = 0;
    uint64_t before = registered, exported_before = exported;
    CU(cuMemAlloc, &memory, 64 * MIB);
    pindown_lease first = use(memory + 5 * MIB + 3, 100);
    CHECK((CUdeviceptr)first.region_start == memory && first.region_length == 64 * MIB);
    CHECK(key(memory, 64 * MIB) == first.keys.rkey && key(memory + 60 * MIB, 1) == first.keys.rkey);
    CHECK(registered == before + 1 && exported == exported_before + !!has_dmabuf);
    CHECK(fcntl(last_descriptor, F_GETFD) < 0);
    CU(cuPointerGetAttribute, &synchronises, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, memory);
    CHECK(synchronises && is_refused(memory + MIB, 64 * MIB, "past the end"));

    pindown_transfer *transfer;
    pindown_piece piece;
    CHECK(!pindown_route(context, (void *)memory, 64 * MIB, PINDOWN_REMOTE_READ, &transfer));
    CHECK(!pindown_transfer_next(transfer, &piece, sizeof piece) && piece.length == 64 * MIB);
    pindown_transfer_end(transfer);
    CU(cuMemFree, memory);
    CHECK(!pindown_collect(context) && deregistered == registered);
}

static void an_rkey_reaches_only_the_pages_that_were_asked_for(void)
{
    CUdeviceptr memory;
    CU(cuMemAlloc, &memory, 64 * MIB);
    uint64_t local = key(memory, 1);
    rights = PINDOWN_REMOTE_WRITE;
    pindown_lease remote = use(memory + 4 * MIB, MIB);
    CHECK((CUdeviceptr)remote.region_start == memory + 4 * MIB && remote.region_length == MIB);
    CHECK(remote.keys.rkey != local && key(memory + 4 * MIB, 1) == remote.keys.rkey);
    rights = PINDOWN_LOCAL_WRITE;
    CU(cuMemFree, memory);
}

/* The driver cannot reuse memory while a card has it. */
static void freed_memory_is_let_go_without_another_call(void)
{
    CUdeviceptr memory;
    CU(cuMemAlloc, &memory, 64 * MIB);
    CHECK(key(memory, 1) && deregistered != registered);
    CU(cuMemFree, memory);
    for (int naps = 0; __atomic_load_n(&deregistered, __ATOMIC_SEQ_CST) != registered; naps++)
        CHECK(naps < 60000 && !usleep(1000));
}

static void a_full_bar_leads_to_eviction(void)
{
    CUdeviceptr memory[6];
    CHECK(!pindown_flush(context));
    bar_regions = 2;
    for (int index = 0; index < 6; index++) {
        CU(cuMemAlloc, &memory[index], CHUNK);
        CHECK(key(memory[index], CHUNK));
    }
    bar_regions = UINT64_MAX;
    for (int index = 0; index < 6; index++)
        CU(cuMemFree, memory[index]);
}

static void a_reused_address_gets_a_new_key(void)
{
    for (size_t size = 512; size <= 32 * MIB; size *= 16) {
        CUdeviceptr neighbour, memory, previous = 0;
        uint64_t old = 0, reuses = 0;
        CU(cuMemAlloc, &neighbour, size);
        uint64_t neighbours_key = key(neighbour, size);
        for (int round = 0; round < 20; round++, previous = memory) {
            CU(cuMemAlloc, &memory, size);
            uint64_t new = key(memory, size);
            CHECK(new > old && new != neighbours_key && key(memory, 1) == new);
            CHECK(key(neighbour, size) == neighbours_key);
            old = new, reuses += memory == previous;
            CU(cuMemFree, memory);
        }
        /* The regions of freed allocations go without a call of collect. */
        CHECK(reuses && registered - deregistered <= 4);
        CU(cuMemFree, neighbour);
    }
}

static void *pin_without_a_context(void *memory)
{
    CUcontext current;
    CHECK(use((CUdeviceptr)memory + MIB, 1).region_length == CHUNK);
    CU(cuCtxGetCurrent, &current);
    return current;
}

static void check_from_another_thread(CUdeviceptr memory)
{
    pthread_t thread;
    void *left_current;
    CHECK(!pindown_flush(context) && !pthread_create(&thread, NULL, pin_without_a_context, (void *)memory));
    CHECK(!pthread_join(thread, &left_current) && !left_current);
}

static void map_new(CUdeviceptr address)
{
    CUmemAllocationProp how = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    CUmemAccessDesc access = {how.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle;
    how.allocFlags.gpuDirectRDMACapable = 1;
    CU(cuMemCreate, &handle, CHUNK, &how, 0);
    CU(cuMemMap, address, CHUNK, 0, handle, 0);
    CU(cuMemSetAccess, address, CHUNK, &access, 1);
    CU(cuMemRelease, handle);
}

static void virtual_memory_is_cached_by_its_mappings(void)
{
    CUdeviceptr range;
    CU(cuMemAddressReserve, &range, 4 * CHUNK, 0, 0, 0);
    map_new(range), map_new(range + CHUNK);
    uint64_t first = key(range, 1), second = key(range + CHUNK, 1);
    CHECK(first != second && key(range + 1, CHUNK - 1) == first);
    CU(cuMemUnmap, range, CHUNK);
    map_new(range);
    CHECK(key(range, 1) != first && key(range + CHUNK, 1) == second);
    uint64_t both = key(range + MIB, CHUNK);
    CHECK(key(range + MIB, CHUNK) == both && is_refused(range, 3 * CHUNK, "past the end"));
    CU(cuMemUnmap, range + CHUNK, CHUNK);
    map_new(range + CHUNK);
    CHECK(key(range + MIB, CHUNK) != both);
    check_from_another_thread(range);

    pindown_lease lease;
    CHECK(!pindown_flush(context) && !pindown_pin_persistent(context, (void *)range, 2 * CHUNK, rights, &lease));
    both = lease.keys.rkey;
    pindown_unpin(context, &lease);
    CHECK(!pindown_collect(context) && registered == deregistered + 1);
    CHECK(key(range + CHUNK, 1) == both && key(range + MIB, CHUNK) == both);
    CU(cuMemUnmap, range + CHUNK, CHUNK);
    CHECK(!pindown_collect(context) && registered == deregistered);
}

/* With HMM, the driver refuses a kernel any mapping that a userfaultfd watches. */
static int is_watched(void)
{
    char line[512];
    int found = 0;
    FILE *list = fopen("/proc/self/smaps", "r");
    while (fgets(line, sizeof line, list))
        found |= !strncmp(line, "VmFlags:", 8) && (strstr(line, " uw") || strstr(line, " um"));
    return fclose(list), found;
}

/* The GPU is under the first of two switches in the sysfs that the suite makes up. */
static void routes_prefer_the_card_under_the_gpus_switch(pindown_rail rail)
{
    pindown *own;
    pindown_transfer *transfer;
    pindown_piece piece;
    CUdeviceptr memory;
    pindown_rail rails[] = {rail, rail};
    rails[0].card = "far", rails[1].card = "near";
    CHECK(!pindown_open_rails(NULL, rails, 2, sizeof rail, &own));
    CU(cuMemAlloc, &memory, 8 * MIB);
    for (int round = 0; round < 3; round++, pindown_transfer_end(transfer)) {
        CHECK(!pindown_route(own, (void *)memory, 8 * MIB, 0, &transfer));
        CHECK(!pindown_transfer_next(transfer, &piece, sizeof piece) && piece.rail == 1 && piece.length == 8 * MIB);
    }
    CHECK(!pindown_close(own));
}

static void other_allocators_are_used_once_or_refused(void)
{
    CUdeviceptr memory;
    CU(cuMemAllocManaged, &memory, MIB, CU_MEM_ATTACH_GLOBAL);
    CHECK(is_refused(memory, MIB, "managed"));
    CU(cuMemAllocAsync, &memory, MIB, NULL);
    CHECK(FIND(cuCtxSynchronize)() == CUDA_SUCCESS);
    uint64_t first = key(memory, MIB);
    CHECK(key(memory, MIB) != first);

    CU(cuMemAlloc, &memory, CHUNK);
    check_from_another_thread(memory);
    CHECK(!pindown_flush(context));
    refusal = EFAULT;
    CHECK(is_refused(memory, 1, "neither as a dma-buf nor by its address"));
    refusal = 0;
}

static double nanoseconds_for_a_hit(CUdeviceptr address)
{
    enum { PINS = 200000 };
    struct timespec start, end;
    uint64_t first = key(address, 1);
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int index = 0; index < PINS; index++)
        CHECK(key(address, 1) == first);
    clock_gettime(CLOCK_MONOTONIC, &end);
    return ((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)) / PINS;
}

int main(int argc, char **argv)
{
    char settings[200];
    CUcontext primary;
    CUdeviceptr memory, host = (CUdeviceptr)fresh(NULL);
    pindown_device card = {.registrar = counting, .register_dmabuf = on_dmabuf};
    card.registrar.register_range = on_address;
    snprintf(settings, sizeof settings, "max_bytes=8m,%s", argc > 1 ? argv[1] : "");
    pindown_rail rail = {.device = &card, .device_size = sizeof card};
    CHECK(!pindown_open_rails(settings, &rail, 1, sizeof rail, &context));
    double before = nanoseconds_for_a_hit(host);
    CHECK(!pindown_flush(context) && !dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD));

    CHECK(key(host, 1) && (!getenv("TEST_WATCHES") || is_watched()));
    CHECK((cuda = dlopen("libcuda.so.1", RTLD_NOW)));
    for (int naps = 0; argc == 1 && is_watched(); naps++)
        CHECK(naps < 60000 && !usleep(1000));
    /* The library is there, and not yet initialised. */
    CHECK(key(host, 1) && !pindown_flush(context));
    CU(cuInit, 0);
    CU(cuDevicePrimaryCtxRetain, &primary, 0);
    CU(cuCtxPushCurrent, primary);
    CU(cuDeviceGetAttribute, &has_dmabuf, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, 0);
    an_allocation_is_registered_whole_once_and_past_the_budget();
    an_rkey_reaches_only_the_pages_that_were_asked_for();
    freed_memory_is_let_go_without_another_call();
    a_full_bar_leads_to_eviction();
    a_reused_address_gets_a_new_key();
    virtual_memory_is_cached_by_its_mappings();
    other_allocators_are_used_once_or_refused();
    if (getenv("SYSFS_PATH"))
        routes_prefer_the_card_under_the_gpus_switch(rail);

    CU(cuMemAlloc, &memory, MIB);
    printf("passed %s dma-buf. A hit takes %.0f ns on the GPU's memory, and took %.0f ns on the host's\n",
           has_dmabuf ? "with" : "without", nanoseconds_for_a_hit(memory), before);
    return pindown_close(context) || deregistered != registered;
}
