/* The mpool component: MPI_Alloc_mem from a pool that is registered with every transport.
 * It is in the rcache's file, under a second name, so that the two share a context. */
#include "components.h"

#include <stdlib.h>

#include "opal/mca/mpool/mpool.h"

#if OPAL_MAJOR_VERSION >= 5
#define MPOOL_VERSION MCA_MPOOL_BASE_VERSION_3_1_0
#else
#define MPOOL_VERSION MCA_MPOOL_BASE_VERSION_3_0_0
#endif
#define RIGHTS "access=local_write+remote_read+remote_write+atomic,widen_rights=on,"

OPAL_DECLSPEC extern mca_mpool_base_component_t mca_mpool_pindown_component;

/* Relaxed: it guards no memory. */
size_t allocated_bytes;

static int priority;
static char *user_hints;

static size_t size_of(void *block)
{
    pindown_allocation found;
    return pindown_find(first_context, block, &found, sizeof found) ? 0 : found.size;
}

static void *from_pool(size_t size, size_t alignment)
{
    static bool has_warned;
    char hints[512];
    pindown_pool *pool;
    pindown_statistics seen;
    void *block;
    snprintf(hints, sizeof hints, RIGHTS "%s", user_hints ? user_hints : "");
    if (pindown_get_pool(first_context, hints, &pool)) {
        if (!__atomic_exchange_n(&has_warned, true, __ATOMIC_RELAXED))
            show_help("no pool", pindown_last_error());
        return NULL;
    }
    /* The pool is pinned for good, on every rail, and must leave the messages room. */
    if (pindown_get_statistics(first_context, 0, &seen, sizeof seen) || size > seen.max_bytes ||
        __atomic_load_n(&allocated_bytes, __ATOMIC_RELAXED) + size > seen.max_bytes / 4 / __atomic_load_n(&first_rails, __ATOMIC_RELAXED) ||
        pindown_pool_allocate(pool, size, alignment, &block))
        return NULL;
    __atomic_add_fetch(&allocated_bytes, size_of(block), __ATOMIC_RELAXED);
    return block;
}

/* Some transports take their own buffers from here and have no other source, so malloc has to step in. */
static void *allocate(mca_mpool_base_module_t *module, size_t size, size_t alignment, uint32_t flags)
{
    (void)module, (void)flags;
    void *block = from_pool(size, alignment);
    return block || !posix_memalign(&block, alignment < 16 ? 16 : alignment, size) ? block : NULL;
}

static void release(mca_mpool_base_module_t *module, void *block)
{
    (void)module;
    size_t size = size_of(block);
    __atomic_sub_fetch(&allocated_bytes, size, __ATOMIC_RELAXED);
    if (!size)
        free(block);
    else if (pindown_free(first_context, block))
        show_help("cannot free", pindown_last_error());
}

static mca_mpool_base_module_t module = {
    .mpool_component = &mca_mpool_pindown_component,
    .mpool_alloc = allocate,
    .mpool_free = release,
    .flags = MCA_MPOOL_FLAGS_MPI_ALLOC_MEM,
};

static int query(const char *hints, int *priority_out, mca_mpool_base_module_t **module_out)
{
    const char *named = hints ? strstr(hints, "mpool=") : NULL;
    /* Acquire: pairs with the store by the first transport. */
    if (!__atomic_load_n(&first_context, __ATOMIC_ACQUIRE) || (named && strncmp(named, "mpool=pindown", 13)))
        return OPAL_ERR_NOT_AVAILABLE;
    *priority_out = named ? 100 : priority;
    *module_out = &module;
    return OPAL_SUCCESS;
}

static int register_parameters(void)
{
    mca_base_component_t *component = &mca_mpool_pindown_component.mpool_version;
    priority = 55;
    user_hints = "";
    mca_base_component_var_register(component, "priority", "Above 50, it serves MPI_Alloc_mem by default",
                                    MCA_BASE_VAR_TYPE_INT, NULL, 0, 0, OPAL_INFO_LVL_3,
                                    MCA_BASE_VAR_SCOPE_READONLY, &priority);
    mca_base_component_var_register(component, "hints", "The hints of pindown's pool, such as page_size=2m",
                                    MCA_BASE_VAR_TYPE_STRING, NULL, 0, 0, OPAL_INFO_LVL_3,
                                    MCA_BASE_VAR_SCOPE_READONLY, &user_hints);
    return OPAL_SUCCESS;
}

mca_mpool_base_component_t mca_mpool_pindown_component = {
    .mpool_version = {MPOOL_VERSION, PINDOWN_COMPONENT_VERSION, .mca_register_component_params = register_parameters},
    .mpool_query = query,
};
