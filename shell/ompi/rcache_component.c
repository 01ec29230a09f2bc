/* The rcache component: it takes grdma's place, and gives each transport a rail. */
#include "components.h"

#include <errno.h>
#include <stdlib.h>

#include "opal/runtime/opal_params.h"
#include "opal/runtime/opal_progress.h"

enum { MAX_RAILS = 32 };

OPAL_DECLSPEC extern mca_rcache_base_component_t mca_rcache_pindown_component;

pindown *first_context;
size_t first_rails;
bool prints_statistics;

static char *user_settings;
static rail_t *last_rail;
static pthread_mutex_t adding = PTHREAD_MUTEX_INITIALIZER;

static int register_parameters(void)
{
    mca_base_component_t *component = &mca_rcache_pindown_component.rcache_version;
    user_settings = "";
    prints_statistics = false;
    mca_base_component_var_register(component, "settings", "pindown's settings, as name=value,name=value",
                                    MCA_BASE_VAR_TYPE_STRING, NULL, 0, 0, OPAL_INFO_LVL_3,
                                    MCA_BASE_VAR_SCOPE_READONLY, &user_settings);
    int index = mca_base_component_var_register(
        component, "print_stats", "Print each transport's hits and misses at the end of the run",
        MCA_BASE_VAR_TYPE_BOOL, NULL, 0, 0, OPAL_INFO_LVL_3, MCA_BASE_VAR_SCOPE_READONLY, &prints_statistics);
    if (mca_base_var_find("opal", "rcache", "grdma", "print_stats") < 0)
        mca_base_var_register_synonym(index, "opal", "rcache", "grdma", "print_stats", 0);
    return OPAL_SUCCESS;
}

static int open_component(void)
{
    mca_base_component_list_item_t *item;
    OPAL_LIST_FOREACH (item, &opal_rcache_base_framework.framework_components, mca_base_component_list_item_t) {
        if (!strcmp(item->cli_component->mca_component_name, "grdma"))
            return OPAL_ERR_NOT_AVAILABLE;
    }
    /* The transports ask for the cache by that name. */
    strcpy(mca_rcache_pindown_component.rcache_version.mca_component_name, "grdma");
    /* pindown has monitors of its own, so Open MPI need not patch libc for it. */
    mca_rcache_base_used_mem_hooks = 1;
    /* A cache of libfabric's beneath ours would hand back the pages of a release that it has missed. */
    setenv("FI_MR_CACHE_MAX_COUNT", "0", 0);
    return OPAL_SUCCESS;
}

/* Deregisters freed memory in a program that calls MPI but pins nothing. */
static int collect_now_and_then(void)
{
    static _Thread_local unsigned calls;
    /* Acquire: pairs with `add_transport`. */
    pindown *context = ++calls % 256 ? NULL : __atomic_load_n(&first_context, __ATOMIC_ACQUIRE);
    if (context)
        pindown_collect(context);
    return 0;
}

static int close_component(void)
{
    if (first_context)
        opal_progress_unregister(collect_now_and_then);
    strcpy(mca_rcache_pindown_component.rcache_version.mca_component_name, "pindown");
    while (last_rail) {
        pindown *context = last_rail->context;
        /* The program may still read what it never freed. A context that stays keeps its rails. */
        bool stays = (context == first_context && allocated_bytes) || pindown_close(context) == EBUSY;
        while (last_rail && last_rail->context == context) {
            rail_t *rail = last_rail;
            last_rail = rail->previous;
            if (!stays)
                free(rail);
        }
    }
    first_context = NULL;
    return OPAL_SUCCESS;
}

static int open_context(const pindown_rail *first, pindown **context)
{
    bool has_chosen = getenv("PINDOWN_MONITOR") || getenv("PINDOWN_CONFIG");
    bool stays = opal_leave_pinned != 0 || opal_leave_pinned_pipeline;
    char *settings;
    /* Like grdma, it serves a request from a region that has more rights. */
    if (asprintf(&settings, "widen_rights=on,%s%s", stays ? "" : "leave_pinned=off,",
                 user_settings ? user_settings : "") < 0)
        return ENOMEM;
    int code = pindown_open_rails(settings, first, 1, sizeof *first, context);
    free(settings);

    pindown_statistics statistics;
    if (code || !stays || pindown_get_statistics(*context, 0, &statistics, sizeof statistics))
        return code;
    /* The messaging layer pipelines large messages unless this says that they stay registered. */
    if (opal_leave_pinned == -1)
        opal_leave_pinned = statistics.leave_pinned && !opal_leave_pinned_pipeline;
    if (!has_chosen && !strcmp(statistics.monitor, "none"))
        show_help("no monitor", "");
    return 0;
}

static mca_rcache_base_module_t *add_transport(mca_rcache_base_resources_t *transport)
{
    rail_t *rail = calloc(1, sizeof *rail);
    if (!rail)
        return NULL;
    rail_init(rail, transport);
    rail->super.rcache_component = &mca_rcache_pindown_component;
    /* A transport expects no call while the program is outside MPI. */
    pindown_device device = {.registrar = rail_registrar, .is_thread_bound = 1};
    device.registrar.user = rail;
    const pindown_rail wanted = {.device = &device, .device_size = sizeof device};

    pthread_mutex_lock(&adding);
    bool has_room = last_rail && last_rail->number + 1 < MAX_RAILS;
    rail->context = has_room ? last_rail->context : NULL;
    int code = has_room ? pindown_add_rail(rail->context, &wanted, sizeof wanted, &rail->number)
                        : open_context(&wanted, &rail->context);
    if (!code) {
        rail->previous = last_rail;
        last_rail = rail;
        /* Relaxed: it only sizes the pool. */
        if (!rail->previous || rail->context == first_context)
            __atomic_store_n(&first_rails, rail->number + 1, __ATOMIC_RELAXED);
        /* Release: pairs with the mpool's loads. */
        if (!rail->previous) {
            __atomic_store_n(&first_context, rail->context, __ATOMIC_RELEASE);
            opal_progress_register_lp(collect_now_and_then);
        }
    }
    pthread_mutex_unlock(&adding);
    if (!code)
        return &rail->super;
    show_help("cannot open", pindown_last_error());
    free(rail->transport.cache_name);
    free(rail);
    return NULL;
}

mca_rcache_base_component_t mca_rcache_pindown_component = {
    .rcache_version = {MCA_RCACHE_BASE_VERSION_3_0_0, PINDOWN_COMPONENT_VERSION,
                       .mca_open_component = open_component, .mca_close_component = close_component,
                       .mca_register_component_params = register_parameters},
    .rcache_init = add_transport,
};
