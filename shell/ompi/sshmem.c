/* The sshmem component: the memory of OpenSHMEM's symmetric heap. Open MPI has agreed on its address
 * and exchanges its keys, so each PE opens a heap by itself. */
#include "oshmem_config.h"

#include "components.h"

#include <mpi.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "oshmem/constants.h"
#include "oshmem/mca/sshmem/sshmem.h"

OPAL_DECLSPEC extern mca_sshmem_base_component_t mca_sshmem_pindown_component;
/* From sshmem/base/base.h, which needs headers that are not installed. */
extern void *mca_sshmem_base_start_address;

static int priority;
static char *user_settings;
static pindown_symmetric *heap;

static int succeed(void) { return OSHMEM_SUCCESS; }

static int gather_alone(void *user, const void *mine, void *all, size_t length)
{
    (void)user;
    memcpy(all, mine, length);
    return 0;
}

static int wait_alone(void *user)
{
    (void)user;
    return 0;
}

/* Open MPI maps the heap's addresses itself from 4.1.8 and 5.0.7 on. It is the library that is asked, since the
 * headers may be another release's. */
static bool has_reserved_addresses(void)
{
    char text[MPI_MAX_LIBRARY_VERSION_STRING];
    int length, major = OPAL_MAJOR_VERSION, minor = OPAL_MINOR_VERSION, release = OPAL_RELEASE_VERSION;
    if (PMPI_Get_library_version(text, &length) == MPI_SUCCESS)
        sscanf(text, "Open MPI v%d.%d.%d", &major, &minor, &release);
    return release >= (major == 4 ? 8 : 7);
}

static int create(map_segment_t *segment, const char *file, size_t size, long hint)
{
    (void)file;
    static const pindown_exchange alone = {.size = 1, .all_gather = gather_alone, .barrier = wait_alone};
    void *start = mca_sshmem_base_start_address;
    char *settings;
    /* A hint asks for a second heap, in a card's memory. */
    if (hint || heap)
        return OSHMEM_ERR_NOT_IMPLEMENTED;
    if (asprintf(&settings, "symmetric_backend=sysv,%s,symmetric_size=%zu,start_address=%p",
                 user_settings ? user_settings : "", size, start) < 0)
        return OSHMEM_ERR_OUT_OF_RESOURCE;
    /* pindown never maps over anything. */
    if (has_reserved_addresses())
        munmap(start, size);
    int code = pindown_symmetric_open(settings, &alone, sizeof alone, &heap);
    free(settings);
    if (code) {
        show_help("no heap", pindown_last_error());
        return OSHMEM_ERR_OUT_OF_RESOURCE;
    }
    memset(segment, 0, sizeof *segment);
    segment->type = MAP_SEGMENT_ALLOC_MMAP;
    segment->seg_id = MAP_SEGMENT_SHM_INVALID;
    segment->seg_size = size;
    segment->super.va_base = start;
    segment->super.va_end = (char *)start + size;
    return OSHMEM_SUCCESS;
}

/* A peer's heap is reached through the transport. */
static void *attach(map_segment_t *segment, sshmem_mkey_t *key)
{
    (void)segment;
    return key->va_base;
}

static int detach(map_segment_t *segment, sshmem_mkey_t *key)
{
    (void)segment;
    if (!key) {
        pindown_symmetric_close(heap);
        heap = NULL;
    }
    return OSHMEM_SUCCESS;
}

static int unlink_segment(map_segment_t *segment)
{
    MAP_SEGMENT_INVALIDATE(segment);
    return OSHMEM_SUCCESS;
}

static mca_sshmem_base_module_t module = {succeed, create, attach, detach, unlink_segment, succeed};

static int query(mca_base_module_t **module_out, int *priority_out)
{
    *module_out = (mca_base_module_t *)&module;
    *priority_out = priority;
    return OSHMEM_SUCCESS;
}

static int query_at_run_time(mca_base_module_t **module_out, int *priority_out, const char *hint)
{
    (void)hint;
    return query(module_out, priority_out);
}

static int register_parameters(void)
{
    mca_base_component_t *component = &mca_sshmem_pindown_component.base_version;
    priority = 10;
    user_settings = "";
    mca_base_component_var_register(component, "priority", "Below the others', so that it has to be asked for",
                                    MCA_BASE_VAR_TYPE_INT, NULL, 0, 0, OPAL_INFO_LVL_3,
                                    MCA_BASE_VAR_SCOPE_READONLY, &priority);
    mca_base_component_var_register(component, "settings", "pindown's settings, such as use_hugepages=on",
                                    MCA_BASE_VAR_TYPE_STRING, NULL, 0, 0, OPAL_INFO_LVL_3,
                                    MCA_BASE_VAR_SCOPE_READONLY, &user_settings);
    return OSHMEM_SUCCESS;
}

mca_sshmem_base_component_t mca_sshmem_pindown_component = {
    .base_version = {MCA_SSHMEM_BASE_VERSION_2_0_0, PINDOWN_COMPONENT_VERSION, .mca_query_component = query,
                     .mca_register_component_params = register_parameters},
    .runtime_query = query_at_run_time,
};
