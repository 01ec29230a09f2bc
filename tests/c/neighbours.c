/* The library in one process with Open MPI and with UCX, opened before them and after. */
#include "monitored.h"

#include <dlfcn.h>
#include <mpi.h>
#include <ucm/api/ucm.h>

static int unmaps_seen_by_ucx;

static void on_unmap(ucm_event_type_t type, ucm_event_t *event, void *user)
{
    (void)type, (void)event, (void)user;
    unmaps_seen_by_ucx++;
}

/* It is not linked, since loading it is enough to hook libc. */
static void start_ucx(void)
{
    void *library = dlopen("libucs.so.0", RTLD_NOW);
    CHECK(library);
    __typeof__(&ucm_set_event_handler) set_handler = dlsym(library, "ucm_set_event_handler");
    CHECK(!set_handler(UCM_EVENT_VM_UNMAPPED, 0, on_unmap, NULL));
}

/* usage: neighbours mpi|ucx SETTINGS MONITOR */
int main(int argc, char **argv)
{
    pindown *before, *after;
    CHECK(argc == 4 && !pindown_open(argv[2], &counting, &before));
    is_monitored(before);
    int is_mpi = !strcmp(argv[1], "mpi"), one = 1, sum = 0;
    if (is_mpi)
        CHECK(!MPI_Init(NULL, NULL));
    else
        start_ucx();

    pindown_symmetric *heap = NULL;
    CHECK(!is_mpi || !pindown_symmetric_open_pmix("symmetric_size=1m", &heap));
    CHECK(!is_mpi || (!pindown_symmetric_barrier(heap) && !pindown_symmetric_close(heap)));
    CHECK(!pindown_open(argv[2], &counting, &after));
    is_monitored(before);
    is_monitored(after);
    CHECK(has_monitor(before, argv[3]) && has_monitor(after, argv[3]));
    if (is_mpi)
        CHECK(!MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD) && sum == 2 && !MPI_Finalize());
    else
        CHECK(unmaps_seen_by_ucx >= 2);
    CHECK(!pindown_close(before) && !pindown_close(after));
    return 0;
}
