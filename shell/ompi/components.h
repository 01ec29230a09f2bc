/* What the components share. */
#ifndef PINDOWN_OMPI_COMPONENTS_H
#define PINDOWN_OMPI_COMPONENTS_H

#include "opal_config.h"

#include <dlfcn.h>
#include <limits.h>
#include <pindown.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "opal/mca/rcache/base/base.h"
#include "opal/util/proc.h"
#include "opal/util/show_help.h"

#define PINDOWN_COMPONENT_VERSION                                                        \
    .mca_component_name = "pindown", .mca_component_major_version = PINDOWN_VERSION_MAJOR, \
    .mca_component_minor_version = PINDOWN_VERSION_MINOR,                                \
    .mca_component_release_version = PINDOWN_VERSION_PATCH

/* Shows a topic of help-pindown.txt, whose text takes the host's name and `detail`. */
static inline void show_help(const char *topic, const char *detail)
{
    static bool is_found;
    Dl_info self;
    if (!__atomic_exchange_n(&is_found, true, __ATOMIC_RELAXED) && dladdr(&is_found, &self)) {
        char directory[PATH_MAX];
        int length = (int)(strrchr(self.dli_fname, '/') - self.dli_fname);
        snprintf(directory, sizeof directory, "%.*s/../../share/openmpi", length, self.dli_fname);
        opal_show_help_add_dir(directory);
    }
    opal_show_help("help-pindown.txt", topic, true, opal_process_info.nodename, detail);
}

/* One transport's cache, which is a rail of a context. */
typedef struct rail {
    mca_rcache_base_module_t super;
    mca_rcache_base_resources_t transport;
    pindown *context;
    size_t number;
    /* All that the transport has registered. Open MPI's own mutex could move a user-level thread. */
    opal_list_t registrations;
    pthread_mutex_t listing;
    /* Whether the transport may be called: from its own first call, since one that fails to start leaves its
     * cache behind, until Open MPI ends it. Relaxed: a thread that misses the change only registers later. */
    bool is_live;
    struct rail *previous;
} rail_t;

/* From rcache_component.c: the context of the first 32 transports, or NULL before the first,
 * and how many it has. */
extern pindown *first_context;
extern size_t first_rails;
extern bool prints_statistics;

/* From rcache_module.c. The registrar's `user` is the rail. */
extern const pindown_registrar rail_registrar;
void rail_init(rail_t *rail, const mca_rcache_base_resources_t *transport);

/* From mpool.c: the size of the blocks that MPI_Free_mem has not freed. */
extern size_t allocated_bytes;

#endif
