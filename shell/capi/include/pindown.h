/* pindown: RDMA registration cache, registered memory, shared pools and a symmetric heap.
 * Generated from shell/capi/src by `UPDATE_HEADER=1 cargo test -p pindown-capi`.
 *
 * - A function that returns int gives 0 or an errno value, and then pindown_last_error says why.
 *   After a failure, its result is all zeros.
 * - `settings` is "name=value,name=value" or NULL. It overrides PINDOWN_* variables, which override
 *   the file that PINDOWN_CONFIG names. "environment=off" reads neither, "config=off" no file, and
 *   "config=PATH" that one.
 * - Any thread may call any function, unless it says otherwise.
 * - A struct that goes with its size may grow at its end. The others never change.
 * - In a forked child, inherited handles pin, allocate and free nothing: they give ECHILD. Closing
 *   them is harmless.
 */

#ifndef PINDOWN_H
#define PINDOWN_H

#include <stddef.h>
#include <stdint.h>

#define PINDOWN_VERSION_MAJOR 1
#define PINDOWN_VERSION_MINOR 2
#define PINDOWN_VERSION_PATCH 0

/* The rights of a region. With none, the device can still read it locally, to send.
 * These are not the bits of IBV_ACCESS_*: convert those with pindown_access_from_verbs. */
#define PINDOWN_LOCAL_WRITE 1u
#define PINDOWN_REMOTE_READ 2u
#define PINDOWN_REMOTE_WRITE 4u
#define PINDOWN_ATOMIC 8u
#define PINDOWN_RELAXED_ORDERING 16u

#define PINDOWN_DESCRIPTOR_SIZE 1025

/* The ways in which pindown_region_get can pin. */
#define PINDOWN_PIN 0u
#define PINDOWN_LOOKUP 1u
#define PINDOWN_PIN_UNCACHED 2u
#define PINDOWN_PIN_PERSISTENT 3u

struct fi_info;
struct fid_domain;
struct fid_ep;
struct ibv_pd;

/* A device or several, their registration caches, and pools of registered memory. */
typedef struct pindown pindown;

/**
 * A pool of registered memory. It lasts until its context is closed.
 */
typedef struct pindown_pool pindown_pool;

/**
 * A buffer that is registered with every rail.
 */
typedef struct pindown_registration pindown_registration;

/**
 * Memory that any process of a job allocates, hands to another as an offset, and that one frees.
 * Any of them may be killed at any moment.
 */
typedef struct pindown_shared pindown_shared;

/**
 * A heap of one size in every process (PE) of a job, where the same calls give the same offsets.
 * Every PE makes the collective calls in the same order, and each includes a barrier.
 */
typedef struct pindown_symmetric pindown_symmetric;

/**
 * One message on its way. Take pieces until there is none, post them, complete each in any order,
 * and take more. One thread at a time uses it.
 */
typedef struct pindown_transfer pindown_transfer;

/**
 * What a transfer needs in order to name a region. For verbs, `handle` is the `ibv_mr`. For
 * libfabric, `lkey` is the descriptor and `handle` the `fid_mr`. For io_uring, both keys are the buffer's index.
 */
typedef struct pindown_keys {
    uint64_t lkey;
    uint64_t rkey;
    void *handle;
} pindown_keys;

/**
 * The program's own way of registering memory. Any thread may call it, and several at once: also one of
 * this library's, unless a `pindown_device` says that it is thread-bound.
 * Both functions return 0 or an errno value. ENOMEM means: evict something and try again.
 * Of this library, they may call pindown_invalidate. A fork handler calls deregister_range: install
 * any handler that locks your registrar before pindown_open.
 */
typedef struct pindown_registrar {
    void *user;
    int (*register_range)(void *user,
                          void *address,
                          size_t length,
                          uint32_t access,
                          pindown_keys *keys);
    int (*deregister_range)(void *user, const pindown_keys *keys);
} pindown_registrar;

/**
 * A registrar with more abilities than `pindown_registrar` has room for. Start from zeros.
 */
typedef struct pindown_device {
    pindown_registrar registrar;
    /**
     * Registers `length` bytes from `offset` in a dma-buf, which work requests name as `address`. The
     * descriptor is not its to close. NULL, or EOPNOTSUPP, means that the device cannot.
     */
    int (*register_dmabuf)(void *user,
                           int descriptor,
                           uint64_t offset,
                           size_t length,
                           uint64_t address,
                           uint32_t access,
                           pindown_keys *keys);
    /**
     * The most regions at one time, and the most bytes in one. 0: no limit.
     */
    size_t max_regions;
    size_t max_region_bytes;
    /**
     * Not 0 if only the threads that use the context may call it. Freed memory is then deregistered
     * by the next pin or pindown_collect, and less is kept cached when memory is short.
     */
    uint64_t is_thread_bound;
} pindown_device;

/**
 * One way out of the host. Start from zeros, and give one of `domain`, `registrar`, `device` and
 * `fabric_domain`. With none, it needs no key.
 */
typedef struct pindown_rail {
    /**
     * It has to outlive the context.
     */
    struct ibv_pd *domain;
    const pindown_registrar *registrar;
    /**
     * In Mbit/s. 0: the port's, or else unknown, which makes all rails count as equal.
     */
    uint32_t bandwidth;
    /**
     * A remainder below this is not split further. 0: 8 KiB.
     */
    uint32_t min_piece;
    /**
     * The largest piece. 0: the port's, or else 1 GiB.
     */
    uint32_t max_piece;
    /**
     * It has to be 0.
     */
    uint32_t reserved;
    const pindown_device *device;
    /**
     * sizeof(*device).
     */
    size_t device_size;
    /**
     * A domain of libfabric, which has to outlive the context and allow fi_mr_reg and fi_close on every
     * thread that uses it, and the info that it was opened with.
     */
    struct fid_domain *fabric_domain;
    const struct fi_info *fabric_info;
    /**
     * What each region is bound to, if the provider has FI_MR_ENDPOINT.
     */
    struct fid_ep *fabric_endpoint;
    /**
     * Not 0 if a peer names a byte by its offset in the region. For libfabric, the info says so.
     */
    uint64_t is_zero_based;
    /**
     * What sysfs calls its card, such as "mlx5_0", so that routes can prefer the nearest. NULL: that of the domain.
     */
    const char *card;
} pindown_rail;

/**
 * Proof that a region stays registered. It may be copied, and unpinned once on any thread.
 */
typedef struct pindown_lease {
    pindown_keys keys;
    /**
     * All that the keys reach: whole pages, and perhaps merged neighbours.
     */
    void *region_start;
    size_t region_length;
    /**
     * For pindown alone.
     */
    uint64_t internal[5];
} pindown_lease;

/**
 * One buffer of a batch.
 */
typedef struct pindown_buffer {
    const void *address;
    size_t length;
    uint32_t access;
} pindown_buffer;

/**
 * The block that holds some address, and what it got of its hints.
 */
typedef struct pindown_allocation {
    void *base;
    /**
     * Its usable size.
     */
    size_t size;
    size_t page_size;
    /**
     * The node that was asked for if all of it is there, or else -1.
     */
    int32_t numa_node;
    /**
     * The rights of its pool.
     */
    uint32_t access;
    /**
     * How many rails have a key.
     */
    size_t rails;
    pindown_keys keys[32];
    /**
     * What they reach on the first rail. That is all of the block, unless it is larger than a region can be.
     */
    void *region_start;
    size_t region_length;
} pindown_allocation;

/**
 * A region of which the caller holds one lease.
 */
typedef struct pindown_region {
    pindown_keys keys;
    /**
     * All that the keys reach.
     */
    void *start;
    size_t length;
    /**
     * What pindown_region_put takes. It is above 0, and the same for every lease of the region.
     */
    uint64_t id;
} pindown_region;

/**
 * A range that is registered with one rail, and its keys there.
 */
typedef struct pindown_memory_region {
    size_t rail;
    /**
     * On a zero-based rail, offsets count from here.
     */
    void *start;
    size_t length;
    pindown_keys keys;
} pindown_memory_region;

/**
 * An allocated block of a shared pool.
 */
typedef struct pindown_shared_block {
    uint64_t offset;
    /**
     * Its usable size.
     */
    uint64_t size;
    uint32_t owner;
    /**
     * Not 0 if that owner has died, or closed the pool.
     */
    uint32_t is_abandoned;
} pindown_shared_block;

/**
 * What a shared pool holds, for all processes together.
 */
typedef struct pindown_shared_statistics {
    uint64_t capacity;
    uint64_t blocks;
    uint64_t block_bytes;
    /**
     * In free blocks that are kept ready for their size class.
     */
    uint64_t spare_bytes;
    uint64_t page_size;
} pindown_shared_statistics;

/**
 * What one rail's cache has done, and what it holds.
 */
typedef struct pindown_statistics {
    uint64_t hits;
    /**
     * Pins that registered. The next eight are the reasons.
     */
    uint64_t misses;
    /**
     * No region touched the buffer.
     */
    uint64_t misses_absent;
    /**
     * Regions held only part of it.
     */
    uint64_t misses_partial;
    /**
     * A region held it, but with other rights.
     */
    uint64_t misses_rights;
    /**
     * The caller asked for a region of its own.
     */
    uint64_t misses_requested;
    /**
     * Not cached: there is no monitor.
     */
    uint64_t misses_no_monitor;
    /**
     * Not cached: a shared or file-backed mapping.
     */
    uint64_t misses_shared_mapping;
    /**
     * Not cached: a mapping that the processor cannot access.
     */
    uint64_t misses_inaccessible;
    /**
     * Not cached: the monitor could not watch it.
     */
    uint64_t misses_unwatchable;
    uint64_t merges;
    uint64_t evictions;
    uint64_t invalidations;
    /**
     * Times that releases came faster than they were read, which empties the cache.
     */
    uint64_t overflows;
    uint64_t failed_deregistrations;
    uint64_t regions;
    uint64_t bytes;
    uint64_t peak_regions;
    uint64_t peak_bytes;
    uint64_t max_regions;
    /**
     * For all rails together.
     */
    uint64_t max_bytes;
    /**
     * Whether whole buffers stay cached, and whether fragments do.
     */
    uint32_t leave_pinned;
    uint32_t leave_pinned_pipeline;
    /**
     * The name of the monitor that is at work now.
     */
    char monitor[16];
    /**
     * What registers memory on this rail: verbs, io_uring, mlock or custom. Only verbs and your own
     * registrar give keys for RDMA.
     */
    char backend[16];
} pindown_statistics;

/**
 * How the PEs reach each other, such as through MPI. Both functions return 0 on success, and
 * are called on the thread that makes a collective call.
 */
typedef struct pindown_exchange {
    void *user;
    size_t rank;
    size_t size;
    /**
     * Fills `all` with the `length` bytes of every PE's `mine`, in the order of their ranks.
     */
    int (*all_gather)(void *user, const void *mine, void *all, size_t length);
    int (*barrier)(void *user);
} pindown_exchange;

/**
 * How to reach a range in another PE.
 */
typedef struct pindown_target {
    /**
     * For loads and stores, or NULL if that PE is not attached.
     */
    void *local;
    /**
     * For RDMA, if that PE has a key: virtual, or an offset if its rails are zero-based. For one that is attached, this PE needs a key too.
     */
    uint64_t address;
    /**
     * One for each of that PE's rails. They last until the heap is registered again or closed.
     */
    const uint64_t *rkeys;
    size_t rails;
    /**
     * How many bytes they reach from there on. That is less than the rest only if a heap takes several regions.
     */
    size_t reach;
} pindown_target;

/**
 * This PE's part of a symmetric heap.
 */
typedef struct pindown_symmetric_info {
    size_t rank;
    /**
     * How many PEs there are.
     */
    size_t size;
    void *base;
    size_t length;
    size_t page_size;
    /**
     * The verbs back end's, or else NULL.
     */
    struct ibv_pd *domain;
    /**
     * How many rails have a key for all of it. If it takes several regions, none has: pin a block, which hits.
     */
    size_t rails;
    pindown_keys keys[32];
} pindown_symmetric_info;

/**
 * What one work request carries.
 */
typedef struct pindown_piece {
    size_t rail;
    /**
     * How far into the message it starts.
     */
    size_t offset;
    /**
     * 0 if there is no piece now: all have been taken, or one has to complete first.
     */
    uint32_t length;
    /**
     * 0 if the rail needs none.
     */
    uint32_t has_keys;
    pindown_keys keys;
    /**
     * The address that a peer uses with the rkey: virtual, or an offset on a zero-based rail.
     */
    uint64_t remote_address;
} pindown_piece;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * The rights that IBV_ACCESS_* flags stand for, whose bits differ. If one stands for none, a pin with the
 * result fails.
 */
uint32_t pindown_access_from_verbs(unsigned int flags);

/**
 * The IBV_ACCESS_* flags that a registrar passes to ibv_reg_mr for `access`.
 */
unsigned int pindown_access_to_verbs(uint32_t access);

/**
 * The library's version, such as "1.2.3".
 */
const char *pindown_version(void);

/**
 * Opens a context over `registrar`, or with NULL over the back end that the settings choose.
 */
int pindown_open(const char *settings, const pindown_registrar *registrar, pindown **out);

/**
 * Opens a context over the program's own protection domain, which has to outlive it.
 */
int pindown_open_verbs(const char *settings, struct ibv_pd *domain, pindown **out);

/**
 * Opens a context over 1 to 32 rails, of which those that need no key come last.
 * `rail_size` is sizeof(pindown_rail).
 */
int pindown_open_rails(const char *settings,
                       const pindown_rail *rails,
                       size_t count,
                       size_t rail_size,
                       pindown **out);

/**
 * Adds a rail while other threads may use the context, and gives its number. The pools' memory is
 * registered with it at once. `rail_size` is sizeof(*rail).
 */
int pindown_add_rail(pindown *context,
                     const pindown_rail *rail,
                     size_t rail_size,
                     size_t *out);

/**
 * Deregisters everything, and frees the context and its pools. NULL is accepted.
 * While it has leases, transfers, or a buffer, shared pool or symmetric heap registered, it returns EBUSY
 * and stays open. After any other result it is gone, and EIO means that some key still works.
 * No other call on it may be running.
 */
int pindown_close(pindown *context);

/**
 * The protection domain of a verbs rail, in which the program makes its queue pairs.
 */
int pindown_protection_domain(pindown *context, size_t rail, struct ibv_pd **out);

/**
 * Reports that these bytes are about to be released, so that no region touching them is used again.
 * Leases keep their keys. It does not allocate or deregister, so an allocator or a registrar may call
 * it, even while pindown_close is calling them.
 */
int pindown_invalidate(pindown *context,
                       const void *address,
                       size_t length);

/**
 * Deregisters every region that touches these bytes. After 0, none of their keys works.
 */
int pindown_revoke(pindown *context, const void *address, size_t length);

/**
 * Revokes everything but the keys of pools.
 */
int pindown_flush(pindown *context);

/**
 * Deregisters what was invalidated and is not leased. Misses do this too. It also finds the regions
 * of freed GPU memory and of changed files.
 */
int pindown_collect(pindown *context);

/**
 * Deregisters one cached region of `rail` that has no lease. ENOENT means that there is none.
 */
int pindown_evict(pindown *context, size_t rail);

/**
 * Why this thread's last call failed: the cause and the remedy. It lasts until the next failure.
 */
const char *pindown_last_error(void);

/**
 * Leases a region that covers the buffer, on the first rail, registering one if need be.
 * EAGAIN means that leases are in the way: unpin something and try again. A len of 0 is refused.
 */
int pindown_pin(pindown *context,
                const void *address,
                size_t length,
                uint32_t access,
                pindown_lease *out);

/**
 * For pindown_hit.h alone: finishes a pin. `marked` is the slot that a failed hit has left marked, if any.
 */
int pindown_finish_pin(pindown *context,
                       const void *address,
                       size_t length,
                       uint32_t access,
                       pindown_lease *out,
                       void *marked);

/**
 * For pindown_hit.h alone: finishes an unpin, which may have freed the lease's slot already.
 */
void pindown_finish_unpin(pindown *context, pindown_lease *lease, int is_freed);

/**
 * Releases a lease. Releasing it again, or one whose pin failed, does nothing. Nor does releasing
 * a copy again, which is logged, but two threads must not release copies at the same moment.
 */
void pindown_unpin(pindown *context, pindown_lease *lease);

/**
 * Pins all of the buffers or none, with at most one system call for each 1,024 hits. Among each
 * 1,024, those that miss, adjoin and have the same rights are registered together.
 */
int pindown_pin_batch(pindown *context,
                      const pindown_buffer *buffers,
                      size_t count,
                      pindown_lease *out);

/**
 * Leases a region that covers the buffer, and never registers one. ENOENT means that no region
 * covers the buffer.
 */
int pindown_lookup(pindown *context,
                   const void *address,
                   size_t length,
                   uint32_t access,
                   pindown_lease *out);

/**
 * Registers the buffer for this lease alone, past the cache but within its limits.
 */
int pindown_pin_uncached(pindown *context,
                         const void *address,
                         size_t length,
                         uint32_t access,
                         pindown_lease *out);

/**
 * Leases a region that is never evicted, under any monitor and in any kind of mapping. You vouch that
 * its file, if it has one, loses no pages. An unmap ends it if the monitor can see that.
 * Otherwise, as with memory from cudaMallocAsync, revoke or invalidate it before its pages go.
 */
int pindown_pin_persistent(pindown *context,
                           const void *address,
                           size_t length,
                           uint32_t access,
                           pindown_lease *out);

/**
 * Registers `length` bytes at `offset` in a dma-buf with one rail, for this lease alone. Work requests
 * name the first of them as `address`, which has to lie as far into a page as `offset` does. The
 * descriptor may be closed afterwards. ENOTSUP means that the device cannot register a dma-buf.
 */
int pindown_pin_dmabuf(pindown *context,
                       size_t rail,
                       int descriptor,
                       uint64_t offset,
                       uint64_t address,
                       size_t length,
                       uint32_t access,
                       pindown_lease *out);

/**
 * Leases a region that covers the buffer on one rail, registering one if need be. For a rail that
 * needs no key, the lease is all zeros.
 */
int pindown_pin_on(pindown *context,
                   size_t rail,
                   const void *address,
                   size_t length,
                   uint32_t access,
                   pindown_lease *out);

/**
 * Leases the smallest region of one rail that covers the buffer, and makes one only under
 * leave_pinned. Otherwise it returns ENOENT.
 */
int pindown_pin_tightest(pindown *context,
                         size_t rail,
                         const void *address,
                         size_t length,
                         uint32_t access,
                         pindown_lease *out);

/**
 * Leases a region for one fragment on one rail, as the receiver of a pipeline needs. It stays
 * cached only under leave_pinned_pipeline.
 */
int pindown_pin_fragment(pindown *context,
                         size_t rail,
                         const void *address,
                         size_t length,
                         uint32_t access,
                         pindown_lease *out);

/**
 * Has fallbacks, deprecated settings and failed deregistrations passed to `sink`, on any thread.
 * It must not call this library, and can be set once. Without it, they are dropped.
 */
int pindown_set_log(void (*sink)(void *user, const char *message), void *user);

/**
 * The pool for `hints`, which are "key=value,key=value" or NULL, with the keys pool, access, max_bytes, reserve,
 * alignment, page_size, transparent, numa_node, require and widen_rights. It is made on first use.
 */
int pindown_get_pool(pindown *context,
                     const char *hints,
                     pindown_pool **out);

/**
 * A block of at least `size` bytes, which may be 0. An `alignment` of 0 means the pool's.
 */
int pindown_pool_allocate(pindown_pool *pool,
                          size_t size,
                          size_t alignment,
                          void **out);

/**
 * Changes the size of a block of `pool`, in place if it can. NULL allocates. After a failure the
 * block is as it was, and `*out` is NULL.
 */
int pindown_pool_reallocate(pindown_pool *pool,
                            void *block,
                            size_t size,
                            size_t alignment,
                            void **out);

/**
 * pindown_get_pool and pindown_pool_allocate in one, as MPI_Alloc_mem needs.
 */
int pindown_allocate(pindown *context, size_t size, const char *hints, void **out);

/**
 * Frees a block of any of the context's pools, on any thread. NULL is accepted.
 */
int pindown_free(pindown *context, void *block);

/**
 * Describes the allocated block that holds `address`, or returns ENOENT. `size` is sizeof(*out).
 */
int pindown_find(pindown *context,
                 const void *address,
                 pindown_allocation *out,
                 size_t size);

/**
 * Deregisters and unmaps every chunk that holds no block.
 */
int pindown_trim(pindown *context);

/**
 * Leases a region of `rail`, for a program that keeps something for each region and nothing for
 * each lease. The region counts these leases, so they are slower than pindown_pin's.
 * `pinning` is PINDOWN_PIN, PINDOWN_LOOKUP, PINDOWN_PIN_UNCACHED or PINDOWN_PIN_PERSISTENT, and means
 * what the function of that name does.
 */
int pindown_region_get(pindown *context,
                       size_t rail,
                       const void *address,
                       size_t length,
                       uint32_t access,
                       uint32_t pinning,
                       pindown_region *out);

/**
 * Releases one lease from pindown_region_get, on any thread. Call it once for each: a call too many
 * gives EINVAL only if the region has no lease left.
 */
int pindown_region_put(pindown *context, uint64_t id);

/**
 * Registers a buffer of any size with every rail, on several threads and in as many regions as it takes. After a
 * failure, none of it is registered. Pins and routes inside it hit, if they ask for no other rights than `access`.
 */
int pindown_register(pindown *context,
                     const void *address,
                     size_t length,
                     uint32_t access,
                     pindown_registration **out);

/**
 * Lists the first `capacity` of its regions, by their addresses and then their rails, and gives the count of all.
 */
int pindown_registration_regions(pindown_registration *registration,
                                 pindown_memory_region *regions,
                                 size_t capacity,
                                 size_t *out);

/**
 * Ends a registration. A region that is still leased goes with its last lease. NULL is accepted.
 */
int pindown_deregister(pindown_registration *registration);

/**
 * Joins the job's pool called `name`, or with NULL its default one, and makes it if no live process has it.
 */
int pindown_shared_open(const char *settings,
                        const char *name,
                        pindown_shared **out);

/**
 * Makes the job's pool called `name`, and returns EBUSY if a live process has it already.
 */
int pindown_shared_create(const char *settings, const char *name, pindown_shared **out);

/**
 * Joins the pool that pindown_shared_descriptor named in another process.
 */
int pindown_shared_attach(const char *settings,
                          const char *descriptor,
                          pindown_shared **out);

/**
 * Detaches. The last process out removes the pool. NULL is accepted.
 */
int pindown_shared_close(pindown_shared *pool);

/**
 * Removes the pool's name, so that nobody else can join. Those who have go on.
 */
int pindown_shared_remove(pindown_shared *pool);

/**
 * The text that another process needs in order to attach. PINDOWN_DESCRIPTOR_SIZE bytes hold it.
 */
int pindown_shared_descriptor(pindown_shared *pool, char *buffer, size_t size);

/**
 * The offset of a block of at least `size` bytes, which is never 0. An `alignment` of 0 means 64.
 */
int pindown_shared_allocate(pindown_shared *pool,
                            size_t size,
                            size_t alignment,
                            uint64_t *out);

/**
 * Changes a block's size, in place if it can. After a failure the block is as it was, and `*out` is 0.
 */
int pindown_shared_reallocate(pindown_shared *pool,
                              uint64_t offset,
                              size_t size,
                              size_t alignment,
                              uint64_t *out);

/**
 * Frees a block, whichever process allocated it. 0 is accepted.
 */
int pindown_shared_free(pindown_shared *pool, uint64_t offset);

/**
 * The owner of the blocks that this handle allocates. The owner 0 is the pool itself, which has the roots.
 */
int pindown_shared_owner(pindown_shared *pool,
                         uint32_t *out);

/**
 * Makes the block at `offset` belong `to` another, in one step that any process may take. ENOENT means that it
 * is no longer `from`'s.
 */
int pindown_shared_transfer(pindown_shared *pool,
                            uint64_t offset,
                            uint32_t from,
                            uint32_t to);

/**
 * Lists the first `capacity` of the allocated blocks, and gives the count of all.
 */
int pindown_shared_blocks(pindown_shared *pool,
                          pindown_shared_block *blocks,
                          size_t capacity,
                          size_t *out);

/**
 * Frees the blocks of `owner`, who has gone, or with 0 those of every owner who has, and gives their size. No
 * process may still be using one that it has not transferred to itself.
 */
int pindown_shared_free_abandoned(pindown_shared *pool,
                                  uint32_t owner,
                                  size_t *out);

/**
 * Where the `length` bytes at `offset` are in this process, if they are all in the pool.
 */
int pindown_shared_address(pindown_shared *pool,
                           uint64_t offset,
                           size_t length,
                           void **out);

/**
 * The offset of `address`.
 */
int pindown_shared_offset_of(pindown_shared *pool, const void *address, uint64_t *out);

/**
 * The offset of the root called `name`, or 0 if there is none.
 */
int pindown_shared_root(pindown_shared *pool, const char *name, uint64_t *out);

/**
 * Makes the block at `offset` the root called `name`, unless there is one, and gives the offset
 * that the root has now. There are 16 roots, and a name has up to 32 bytes.
 */
int pindown_shared_publish_root(pindown_shared *pool,
                                const char *name,
                                uint64_t offset,
                                uint64_t *out);

/**
 * Forgets the root called `name`. Its block stays allocated, and is the caller's.
 */
int pindown_shared_remove_root(pindown_shared *pool, const char *name);

/**
 * Registers all of the blocks with every rail of `context`, so that pinning one with that
 * access is a hit. That lasts until the pool is closed.
 */
int pindown_shared_register(pindown_shared *pool,
                            pindown *context,
                            uint32_t access);

/**
 * Reports what the pool holds, which takes time in proportion to the blocks. `size` is
 * sizeof(*out).
 */
int pindown_shared_get_statistics(pindown_shared *pool,
                                  pindown_shared_statistics *out,
                                  size_t size);

/**
 * The counters of a rail that has a device. `size` is sizeof(*out).
 */
int pindown_get_statistics(pindown *context,
                           size_t rail,
                           pindown_statistics *out,
                           size_t size);

/**
 * Each thing that was tried and could not be had, with the reason, a line each.
 * ERANGE means that the text was cut short.
 */
int pindown_fallbacks(pindown *context, char *buffer, size_t size);

/**
 * Sets a heap up. Collective: if one PE fails at any step, all fail with its reason.
 * `exchange_size` is sizeof(*exchange).
 */
int pindown_symmetric_open(const char *settings,
                           const pindown_exchange *exchange,
                           size_t exchange_size,
                           pindown_symmetric **out);

/**
 * Sets a heap up among the processes of this node that have the same job setting. With a `size` of
 * 0, the launcher gives the rank and the size.
 */
int pindown_symmetric_open_node(const char *settings,
                                size_t rank,
                                size_t size,
                                pindown_symmetric **out);

/**
 * Sets a heap up among all the processes that mpirun or srun --mpi=pmix started.
 * In an MPI program, call MPI_Init first.
 */
int pindown_symmetric_open_pmix(const char *settings, pindown_symmetric **out);

/**
 * Frees this PE's part. Pass a barrier first, so that no peer is still using it. NULL is accepted.
 */
int pindown_symmetric_close(pindown_symmetric *heap);

/**
 * Registers the heap and the global variables with every rail of `context` until the heap is closed, and exchanges the keys.
 * Collective. No other thread may use the heap meanwhile.
 */
int pindown_symmetric_register(pindown_symmetric *heap,
                               pindown *context);

/**
 * A block of at least `size` bytes. An `alignment` of 0 means 64. Collective.
 */
int pindown_symmetric_allocate(pindown_symmetric *heap,
                               size_t size,
                               size_t alignment,
                               void **out);

/**
 * Changes a block's size. After a failure the block is as it was, and `*out` is NULL. Collective.
 */
int pindown_symmetric_reallocate(pindown_symmetric *heap,
                                 void *block,
                                 size_t size,
                                 size_t alignment,
                                 void **out);

/**
 * Frees a block. NULL is accepted. Collective.
 */
int pindown_symmetric_free(pindown_symmetric *heap, void *block);

/**
 * Returns once every PE has called it.
 */
int pindown_symmetric_barrier(pindown_symmetric *heap);

/**
 * Where PE `pe` has the `length` bytes that are at `address` here, in the heap or among the program's global
 * variables. `size` is sizeof(*out).
 */
int pindown_symmetric_translate(pindown_symmetric *heap,
                                const void *address,
                                size_t length,
                                size_t pe,
                                pindown_target *out,
                                size_t size);

/**
 * Copies from `source` to PE `pe`'s object at `symmetric`. That PE has to be attached.
 */
int pindown_symmetric_put(pindown_symmetric *heap,
                          void *symmetric,
                          const void *source,
                          size_t length,
                          size_t pe);

/**
 * Copies from PE `pe`'s object at `symmetric` to `destination`. That PE has to be attached.
 */
int pindown_symmetric_get(pindown_symmetric *heap,
                          void *destination,
                          const void *symmetric,
                          size_t length,
                          size_t pe);

/**
 * Describes this PE's part. `size` is sizeof(*out).
 */
int pindown_symmetric_get_info(pindown_symmetric *heap,
                               pindown_symmetric_info *out,
                               size_t size);

/**
 * Starts a message in the best way: over regions that cover it; else registered whole, if
 * leave_pinned is in effect and it fits the limits, or it is small; else as fragments. One that takes several regions
 * goes as their pieces, of which a few are in flight at a time.
 */
int pindown_route(pindown *context,
                  const void *address,
                  size_t length,
                  uint32_t access,
                  pindown_transfer **out);

/**
 * Starts a message that goes all at once, and never as fragments. ENOENT means that no rail has
 * the message registered, and ERANGE that the rails that it would take carry less than half of the
 * bandwidth.
 */
int pindown_choose_rails(pindown *context,
                         const void *address,
                         size_t length,
                         uint32_t access,
                         pindown_transfer **out);

/**
 * Starts a message that goes as fragments, whatever is registered.
 */
int pindown_pipeline(pindown *context,
                     const void *address,
                     size_t length,
                     uint32_t access,
                     pindown_transfer **out);

/**
 * The next piece, registered if need be. `size` is sizeof(*out). A failure releases every piece
 * and is final, so with everything leased it is ENOMEM and not EAGAIN.
 */
int pindown_transfer_next(pindown_transfer *transfer,
                          pindown_piece *out,
                          size_t size);

/**
 * Says that the piece at `offset` has arrived, after which its keys may stop working.
 */
int pindown_transfer_complete(pindown_transfer *transfer, size_t offset);

/**
 * Releases everything and frees the transfer, whether it is finished, has failed or is cancelled.
 * Returns the bytes that were completed. NULL is accepted.
 */
size_t pindown_transfer_end(pindown_transfer *transfer);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PINDOWN_H */

/* In an optimised build, a hit of pindown_pin and its pindown_unpin are inlined. */
#if defined(__GNUC__) && defined(__OPTIMIZE__) && defined(__LP64__) && !defined(PINDOWN_NO_INLINE) && \
    (defined(__x86_64__) || defined(__aarch64__))
#include "pindown_hit.h"
#endif

/* With GCC, a call whose rights are written as IBV_ACCESS_* does not compile, since it would swap remote reads and writes. */
#if defined(__GNUC__) && !defined(__clang__) && !defined(__INTEL_COMPILER) && !defined(__NVCOMPILER) && \
    !defined(__CUDACC__) && !defined(PINDOWN_NO_ACCESS_CHECK)
#if (defined(__cplusplus) && __cplusplus >= 201103L) || (defined(__STDC_VERSION__) && __STDC_VERSION__ >= 199901L)
extern pindown *pindown_wrong_access_(void) __attribute__((__error__("convert IBV_ACCESS_* with pindown_access_from_verbs")));
#define PINDOWN_CHECKED_(context, text) \
    (__builtin_strstr(text, ", IBV_ACCESS_") && !__builtin_strchr(text, '?') ? pindown_wrong_access_() : (context))
#define pindown_pin(context, ...) pindown_pin(PINDOWN_CHECKED_(context, #__VA_ARGS__), __VA_ARGS__)
#define pindown_lookup(context, ...) pindown_lookup(PINDOWN_CHECKED_(context, #__VA_ARGS__), __VA_ARGS__)
#define pindown_pin_uncached(context, ...) pindown_pin_uncached(PINDOWN_CHECKED_(context, #__VA_ARGS__), __VA_ARGS__)
#define pindown_pin_persistent(context, ...) pindown_pin_persistent(PINDOWN_CHECKED_(context, #__VA_ARGS__), __VA_ARGS__)
#define pindown_pin_dmabuf(context, ...) pindown_pin_dmabuf(PINDOWN_CHECKED_(context, #__VA_ARGS__), __VA_ARGS__)
#define pindown_pin_on(context, ...) pindown_pin_on(PINDOWN_CHECKED_(context, #__VA_ARGS__), __VA_ARGS__)
#define pindown_pin_tightest(context, ...) pindown_pin_tightest(PINDOWN_CHECKED_(context, #__VA_ARGS__), __VA_ARGS__)
#define pindown_pin_fragment(context, ...) pindown_pin_fragment(PINDOWN_CHECKED_(context, #__VA_ARGS__), __VA_ARGS__)
#define pindown_region_get(context, ...) pindown_region_get(PINDOWN_CHECKED_(context, #__VA_ARGS__), __VA_ARGS__)
#define pindown_register(context, ...) pindown_register(PINDOWN_CHECKED_(context, #__VA_ARGS__), __VA_ARGS__)
#define pindown_route(context, ...) pindown_route(PINDOWN_CHECKED_(context, #__VA_ARGS__), __VA_ARGS__)
#define pindown_choose_rails(context, ...) pindown_choose_rails(PINDOWN_CHECKED_(context, #__VA_ARGS__), __VA_ARGS__)
#define pindown_pipeline(context, ...) pindown_pipeline(PINDOWN_CHECKED_(context, #__VA_ARGS__), __VA_ARGS__)
#define pindown_shared_register(pool, context, access) pindown_shared_register(pool, PINDOWN_CHECKED_(context, ", " #access), access)
#endif
#endif
