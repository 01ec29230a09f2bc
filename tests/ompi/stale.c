/* Two ranks send a buffer, replace its pages in some way, and send it again. Rank 1 prints for each
 * way whether the new data arrived. Only a transport that pins memory can get it wrong. */
#define _GNU_SOURCE
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { LENGTH = 256 << 10, DONTNEED_LOCKED = 24 };

static char *map(void *address)
{
    return mmap(address, LENGTH, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0), -1, 0);
}

static int unmap(char *buffer) { return munmap(buffer, LENGTH) || map(buffer) != buffer; }
static int remap(char *buffer) { return mremap(map(NULL), LENGTH, LENGTH, MREMAP_MAYMOVE | MREMAP_FIXED, buffer) != buffer; }
static int advise(char *buffer) { return madvise(buffer, LENGTH, DONTNEED_LOCKED); }
static int call(char *buffer) { return syscall(SYS_madvise, buffer, LENGTH, MADV_DONTNEED); }

/* Whether all of `byte` got from rank 0's buffer to rank 1. */
static int arrives(int rank, char *buffer, char byte)
{
    static char inbox[LENGTH], expected[LENGTH];
    if (rank == 0)
        return MPI_Send(memset(buffer, byte, LENGTH), LENGTH, MPI_BYTE, 1, 0, MPI_COMM_WORLD) == MPI_SUCCESS;
    MPI_Recv(inbox, LENGTH, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return !memcmp(inbox, memset(expected, byte, LENGTH), LENGTH);
}

int main(int argc, char **argv)
{
    const struct {
        const char *name;
        int (*replace)(char *);
    } ways[] = {{"munmap", unmap}, {"mremap", remap}, {"MADV_DONTNEED_LOCKED", advise}, {"syscall", call}};
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int way = 0; way < 4; way++) {
        char *buffer = map(NULL);
        if (!arrives(rank, buffer, 2 * way + 1) || ways[way].replace(buffer))
            MPI_Abort(MPI_COMM_WORLD, 2);
        int is_right = arrives(rank, buffer, 2 * way + 2);
        if (rank == 1)
            printf("%s: %s data\n", ways[way].name, is_right ? "right" : "wrong");
    }
    return MPI_Finalize();
}
