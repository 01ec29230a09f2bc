/* The rcache and the mpool as Open MPI's transports use them, with transports that only count. */
#include "opal_config.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "opal/mca/mpool/base/base.h"
#include "opal/mca/rcache/base/base.h"
#include "opal/runtime/opal.h"
#include "opal/runtime/opal_params.h"
#if OPAL_MAJOR_VERSION >= 5
#include "opal/mca/accelerator/accelerator.h"
#endif

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #holds), exit(1)))

enum { LENGTH = 1 << 16, ANY = MCA_RCACHE_ACCESS_ANY };
typedef mca_rcache_base_registration_t registration_t;

typedef struct {
    mca_rcache_base_module_t *cache;
    _Atomic int made, live;
    int most, failure;
} transport_t;

/* A transport keeps its own fields after Open MPI's. */
typedef struct {
    registration_t super;
    transport_t *owner;
    int number;
} extended_t;

static int on_register(void *user, void *base, size_t size, registration_t *made)
{
    transport_t *transport = user;
    CHECK(made->base == base && made->bound == made->base + size - 1);
    if (transport->failure)
        return transport->failure;
    if (transport->most && transport->live >= transport->most)
        return OPAL_ERR_OUT_OF_RESOURCE;
    transport->live++;
    ((extended_t *)made)->owner = transport;
    ((extended_t *)made)->number = ++transport->made;
    return OPAL_SUCCESS;
}

static int on_deregister(void *user, registration_t *registration)
{
    CHECK(((extended_t *)registration)->owner == user);
    ((extended_t *)registration)->owner = NULL;
    ((transport_t *)user)->live--;
    return OPAL_SUCCESS;
}

static void start(transport_t *transport)
{
    char name[] = "counting";
    mca_rcache_base_resources_t resources = {name, transport, sizeof(extended_t), on_register, on_deregister};
    CHECK((transport->cache = mca_rcache_base_module_create("grdma", NULL, &resources)));
}

static char *fresh(void *address, size_t length)
{
    void *pages = mmap(address, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0), -1, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

static registration_t *get(transport_t *transport, void *address, size_t length, uint32_t flags, int32_t access)
{
    registration_t *got;
    CHECK(transport->cache->rcache_register(transport->cache, address, length, flags, access, &got) == OPAL_SUCCESS);
    CHECK(got->base <= (unsigned char *)address && got->bound + 1 >= (unsigned char *)address + length);
    CHECK(got->rcache == transport->cache && (got->access_flags & access) == access && ((extended_t *)got)->owner == transport);
    return got;
}

/* Returns the number of the registration that it releases. */
static int put(transport_t *transport, registration_t *registration)
{
    int number = ((extended_t *)registration)->number;
    CHECK(transport->cache->rcache_deregister(transport->cache, registration) == OPAL_SUCCESS);
    return number;
}

static int use(transport_t *transport, void *address, uint32_t flags)
{
    return put(transport, get(transport, address, LENGTH, flags, ANY));
}

static int found(transport_t *transport, void *address)
{
    registration_t *got;
    CHECK(transport->cache->rcache_find(transport->cache, address, LENGTH, &got) == OPAL_SUCCESS);
    return got ? put(transport, got) : 0;
}

static void empty(transport_t *transport)
{
    while (transport->cache->rcache_evict(transport->cache)) {
    }
}

static void caching(transport_t *one)
{
    char *buffer = fresh(NULL, LENGTH);
    CHECK(!found(one, buffer));
    int first = use(one, buffer, 0);
    CHECK(use(one, buffer, 0) == first && found(one, buffer) == first);
    CHECK(put(one, get(one, buffer + 5000, 1, 0, MCA_RCACHE_ACCESS_REMOTE_READ)) == first);

    /* A release ends it, but not under its user. */
    registration_t *held = get(one, buffer, LENGTH, 0, ANY);
    CHECK(use(one, fresh(buffer, LENGTH), 0) == first + 1 && one->live == 2);
    CHECK(put(one, held) == first && one->live == 1);
    CHECK(one->cache->rcache_invalidate_range(one->cache, buffer, 1) == OPAL_SUCCESS && !found(one, buffer));
    empty(one);
    CHECK(one->live == 0);
}

static void limits(transport_t *one)
{
    char *buffers = fresh(NULL, 8 * LENGTH);
    registration_t *refused, *held = get(one, buffers, LENGTH, 0, ANY);
    one->most = 2;
    for (int index = 1; index < 4; index++)
        use(one, buffers + 2 * index * LENGTH, 0);
    one->most = 1;
    CHECK(one->cache->rcache_register(one->cache, buffers + 2 * LENGTH, 1, 0, ANY, &refused) == OPAL_ERR_OUT_OF_RESOURCE && !refused);
    one->failure = OPAL_ERR_NOT_SUPPORTED;
    CHECK(one->cache->rcache_register(one->cache, buffers + 2 * LENGTH, 1, 0, ANY, &refused) == OPAL_ERR_NOT_SUPPORTED);
    one->most = one->failure = 0;
    CHECK(one->live == 1 && !one->cache->rcache_evict(one->cache));
    put(one, held);
    empty(one);

    /* What is past max_bytes, or empty, is for the transport to refuse. */
    put(one, get(one, fresh(NULL, 1 << 30), 1 << 30, 0, ANY));
    put(one, get(one, buffers + 1, 0, 0, ANY));
    CHECK(one->live == 0);
}

static void flags(transport_t *one)
{
    char *buffer = fresh(NULL, LENGTH);
    int cached = use(one, buffer, 0);
    registration_t *own = get(one, buffer, LENGTH, MCA_RCACHE_FLAGS_CACHE_BYPASS | MCA_RCACHE_FLAGS_RESV0, ANY);
    CHECK(own->flags & MCA_RCACHE_FLAGS_RESV0 && put(one, own) != cached);
    CHECK(one->live == 1 && found(one, buffer) == cached);
    empty(one);

    /* A persistent one serves others, even in a mapping that is never cached, and ends with its last user. */
    buffer = mmap(NULL, LENGTH, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    own = get(one, buffer, LENGTH, MCA_RCACHE_FLAGS_PERSIST, ANY);
    registration_t *other = get(one, buffer, 1, 0, ANY);
    CHECK(other == own && own->flags & MCA_RCACHE_FLAGS_PERSIST && !one->cache->rcache_evict(one->cache));
    CHECK(put(one, own) == found(one, buffer) && one->live == 1);
    put(one, other);
    CHECK(one->live == 0 && !found(one, buffer));
}

#if OPAL_MAJOR_VERSION >= 5
static opal_accelerator_buffer_id_t allocation = 7;

static int get_buffer_id(int device, const void *address, opal_accelerator_buffer_id_t *id)
{
    (void)device, (void)address;
    *id = allocation;
    return OPAL_SUCCESS;
}

static void device_memory(transport_t *one)
{
    char *buffer = fresh(NULL, LENGTH);
    opal_accelerator.get_buffer_id = get_buffer_id;
    int first = use(one, buffer, MCA_RCACHE_FLAGS_ACCELERATOR_MEM);
    CHECK(use(one, buffer, MCA_RCACHE_FLAGS_ACCELERATOR_MEM) == first);
    allocation++;
    CHECK(use(one, buffer, MCA_RCACHE_FLAGS_ACCELERATOR_MEM) == first + 1);
    CHECK(use(one, buffer, MCA_RCACHE_FLAGS_ACCELERATOR_MEM) == first + 1 && one->live == 1);
    empty(one);
}
#else
static void device_memory(transport_t *one)
{
    registration_t *got = get(one, fresh(NULL, LENGTH), LENGTH, MCA_RCACHE_FLAGS_CUDA_GPU_MEM, ANY);
    CHECK(got->flags & MCA_RCACHE_FLAGS_CUDA_GPU_MEM);
    put(one, got);
    empty(one);
}
#endif

static char *contended;

static void *hammer(void *transport)
{
    for (int round = 0; round < 100000; round++)
        use(transport, contended + round % 3 * 2 * LENGTH, 0);
    return NULL;
}

static void threads(transport_t *one)
{
    pthread_t others[2];
    contended = fresh(NULL, 6 * LENGTH);
    for (int index = 0; index < 2; index++)
        CHECK(!pthread_create(&others[index], NULL, hammer, one));
    for (int round = 0; round < 2000; round++)
        round % 2 ? empty(one) : (void)fresh(contended, LENGTH);
    for (int index = 0; index < 2; index++)
        CHECK(!pthread_join(others[index], NULL));
    fresh(contended, 6 * LENGTH);
    empty(one);
    CHECK(one->live == 0);
}

/* The pool's memory is registered with every transport, whenever that came. */
static void pool(transport_t *one)
{
    static transport_t later[33];
    char *block = mca_mpool_base_alloc(LENGTH, NULL, NULL);
    CHECK(one->live == 1 && use(one, block, 0) == one->made && one->live == 1);
    for (int index = 0; index < 33; index++) {
        start(&later[index]);
        /* It may yet fail to start, so it is not called before it has called. */
        CHECK(later[index].live == 0 && use(&later[index], block, 0) == 1);
        CHECK(use(&later[index], block + 4096, 0) == 1 + (index >= 31));
    }
    mca_mpool_base_module_t *source = mca_mpool_base_module_lookup(NULL);
    char *past_the_pool = source->mpool_alloc(source, 256 << 20, 4096, 0);
    CHECK(past_the_pool && !found(one, past_the_pool));
    source->mpool_free(source, past_the_pool);
    char *plain = mca_mpool_base_alloc(LENGTH, NULL, "mpool=other");
    CHECK(!found(one, plain) && mca_mpool_base_free(plain) == OPAL_SUCCESS);

    /* A transport that has ended holds nothing, and is not called again. */
    for (int index = 0; index < 33; index++) {
        CHECK(mca_rcache_base_module_destroy(later[index].cache) == OPAL_SUCCESS && later[index].live == 0);
        later[index].cache = NULL;
    }
    char *large = mca_mpool_base_alloc(3 << 20, NULL, NULL);
    CHECK(one->live == 2 && found(one, large) == one->made);
    CHECK(mca_mpool_base_free(large) == OPAL_SUCCESS && mca_mpool_base_free(block) == OPAL_SUCCESS);
}

int main(int argc, char **argv)
{
    static transport_t one;
    CHECK(opal_init(&argc, &argv) == OPAL_SUCCESS);
    opal_set_using_threads(true);
    CHECK(mca_base_framework_open(&opal_rcache_base_framework, 0) == OPAL_SUCCESS);
    CHECK(mca_base_framework_open(&opal_mpool_base_framework, 0) == OPAL_SUCCESS);
    /* With no transport yet, the memory comes from malloc. */
    CHECK(mca_mpool_base_free(mca_mpool_base_alloc(LENGTH, NULL, NULL)) == OPAL_SUCCESS);
    CHECK(!strcmp(getenv("FI_MR_CACHE_MAX_COUNT"), "0"));
    opal_leave_pinned = argc > 1 ? 0 : -1;
    start(&one);
    if (argc > 1) {
        char *buffer = fresh(NULL, LENGTH);
        CHECK(use(&one, buffer, 0) == 1 && use(&one, buffer, 0) == 2 && one.live == 0);
    } else {
        CHECK(opal_leave_pinned == 1);
        caching(&one), limits(&one), flags(&one), device_memory(&one), threads(&one), pool(&one);
    }
    CHECK(mca_base_framework_close(&opal_mpool_base_framework) == OPAL_SUCCESS);
    CHECK(mca_base_framework_close(&opal_rcache_base_framework) == OPAL_SUCCESS && one.live == 0);
    return 0;
}
