/* The hit of pindown_pin and pindown_unpin, for the compiler to inline. pindown.h includes this file,
 * unless PINDOWN_NO_INLINE is defined. Nothing in it is for programs to use.
 *
 * It reads the library's own data, in the layout of one version. With a library that has another,
 * every call goes to the library. It repeats core/src/cache/hit.rs, which has the reasons for each step
 * and each ordering. The library only ever gets a copy of the lease, so that the program's own can stay
 * in registers. */
#ifndef PINDOWN_HIT_H
#define PINDOWN_HIT_H

#ifdef __cplusplus
extern "C" {
#endif

#define PINDOWN_HIT_VERSION_ 3u
#define PINDOWN_HIT_LOAD_(place, order) __atomic_load_n(&(place), __ATOMIC_##order)
#define PINDOWN_HIT_STORE_(place, value, order) __atomic_store_n(&(place), value, __ATOMIC_##order)
#define PINDOWN_HIT_UNLESS_(holds) if (__builtin_expect(!(holds), 0)) goto slowly_
/* The library has the definition that a pointer to the function points to. */
#define PINDOWN_HIT_INLINE_ extern __inline__ __attribute__((__gnu_inline__, __always_inline__))

struct pindown_thread_ {
    size_t identity, number;
};

struct pindown_slot_ {
    uint32_t id, generation, next, older;
};

struct pindown_ring_ {
    size_t hits;
    uint32_t cursor, rest[29];
};

struct pindown_region_ {
    size_t state, start, length;
    pindown_keys keys;
    uint32_t check, unused;
    size_t count;
};

struct pindown_gate_ {
    size_t drained, reviewed;
};

/* The start of a context. Every version has `version` here, and only this one has at `stamp` the first
 * private word of its leases. */
struct __attribute__((__may_alias__)) pindown_layout_ {
    uint64_t version;
    const struct pindown_thread_ *directory;
    uint64_t stamp;
    struct pindown_ring_ *rings;
    struct pindown_slot_ *slots;
    const struct pindown_gate_ *gate;
    const size_t *journal_head, *canary;
    const uint32_t *index;
    size_t index_mask;
    const struct pindown_region_ *regions;
    const size_t *counter;
};

PINDOWN_HIT_INLINE_ int pindown_pin(pindown *context_, const void *address_, size_t length_,
                                    uint32_t access_, pindown_lease *out_)
{
    const struct pindown_layout_ *cache_ = (const struct pindown_layout_ *)(void *)context_;
    const struct pindown_thread_ *thread_;
    const struct pindown_gate_ *gate_;
    const struct pindown_region_ *region_;
    struct pindown_ring_ *ring_;
    struct pindown_slot_ *slot_, *marked_ = NULL;
    pindown_lease copy_;
    size_t identity_, flags_, start_, size_, offset_;
    uint32_t id_;
    int code_;
    /* The flags that rule a region out: it lacks a right, has one too many, or needs more than this hit. */
    const uint32_t asked_ = access_ | (access_ & 12u ? 1u : 0u), remote_ = asked_ & 14u;
    const size_t conflicts_ =
        (asked_ & 15u) | (~asked_ & 16u) | (remote_ ? (14u & ~remote_) << 4 : 0x100u) | 0x9E00u;

    if (__builtin_expect(!out_, 0))
        return pindown_finish_pin(context_, address_, length_, access_, NULL, NULL);
    PINDOWN_HIT_UNLESS_(cache_ && access_ <= 31u && cache_->version == PINDOWN_HIT_VERSION_);
    /* Volatile, since a user-level thread may have moved to another thread since its last call. */
#ifdef __x86_64__
    __asm__ __volatile__("mov{q %%fs:0, %0| %0, qword ptr fs:0}" : "=r"(identity_));
#else
    __asm__ __volatile__("mrs %0, tpidr_el0" : "=r"(identity_));
#endif
    thread_ = &cache_->directory[identity_ * UINT64_C(0x9E3779B97F4A7C15) >> 52];
    for (; __builtin_expect(PINDOWN_HIT_LOAD_(thread_->identity, RELAXED) != identity_, 0); thread_++)
        PINDOWN_HIT_UNLESS_(PINDOWN_HIT_LOAD_(thread_->identity, RELAXED));
    ring_ = &cache_->rings[thread_->number];
    gate_ = cache_->gate;
    PINDOWN_HIT_UNLESS_(PINDOWN_HIT_LOAD_(gate_->reviewed, ACQUIRE) == PINDOWN_HIT_LOAD_(*cache_->canary, RELAXED));
    PINDOWN_HIT_UNLESS_(PINDOWN_HIT_LOAD_(gate_->drained, ACQUIRE) == PINDOWN_HIT_LOAD_(*cache_->journal_head, RELAXED));
    slot_ = &cache_->slots[PINDOWN_HIT_LOAD_(ring_->cursor, RELAXED)];
    PINDOWN_HIT_UNLESS_(!PINDOWN_HIT_LOAD_(slot_->id, ACQUIRE));

    id_ = PINDOWN_HIT_LOAD_(cache_->index[(((size_t)address_ >> 12) + remote_ * 0x9E3779u) & cache_->index_mask], ACQUIRE);
    region_ = &cache_->regions[id_];
    PINDOWN_HIT_STORE_(slot_->id, id_, RELEASE);
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    marked_ = slot_;
    flags_ = PINDOWN_HIT_LOAD_(region_->state, ACQUIRE) & conflicts_;
    /* A region may have a check that is only a comparison. */
    if (__builtin_expect(flags_ != 0, 0))
        PINDOWN_HIT_UNLESS_(flags_ == 0x8000u && !region_->check &&
                            region_->count == PINDOWN_HIT_LOAD_(*cache_->counter, RELAXED));
    start_ = PINDOWN_HIT_LOAD_(region_->start, RELAXED);
    size_ = PINDOWN_HIT_LOAD_(region_->length, RELAXED);
    offset_ = (size_t)address_ - start_;
    PINDOWN_HIT_UNLESS_(offset_ <= size_ && length_ - 1 < size_ - offset_);
    PINDOWN_HIT_STORE_(ring_->cursor, slot_->next, RELAXED);
    PINDOWN_HIT_STORE_(ring_->hits, ring_->hits + 1, RELAXED);

    out_->keys = region_->keys;
    out_->region_start = (void *)start_;
    out_->region_length = size_;
    out_->internal[0] = cache_->stamp;
    out_->internal[1] = (size_t)slot_;
    out_->internal[2] = (size_t)region_;
    out_->internal[3] = slot_->generation;
    out_->internal[4] = 0;
    return 0;

slowly_:
    code_ = pindown_finish_pin(context_, address_, length_, access_, &copy_, marked_);
    *out_ = copy_;
    return code_;
}

PINDOWN_HIT_INLINE_ void pindown_unpin(pindown *context_, pindown_lease *lease_)
{
    const struct pindown_layout_ *cache_ = (const struct pindown_layout_ *)(void *)context_;
    const struct pindown_region_ *region_;
    struct pindown_slot_ *slot_;
    pindown_lease copy_;
    uint32_t generation_;
    int is_freed_ = 0;

    if (!lease_)
        return;
    PINDOWN_HIT_UNLESS_(cache_ && lease_->internal[0] == cache_->stamp);
    slot_ = (struct pindown_slot_ *)lease_->internal[1];
    region_ = (const struct pindown_region_ *)lease_->internal[2];
    generation_ = PINDOWN_HIT_LOAD_(slot_->generation, RELAXED);
    /* It differs after a release, and for a lease that is counted in its region. */
    PINDOWN_HIT_UNLESS_(lease_->internal[3] == generation_);
    PINDOWN_HIT_STORE_(slot_->generation, generation_ + 1, RELAXED);
    PINDOWN_HIT_STORE_(slot_->id, 0u, RELEASE);
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    is_freed_ = 1;
    PINDOWN_HIT_UNLESS_(!(PINDOWN_HIT_LOAD_(region_->state, ACQUIRE) & 0x3000u));
    lease_->internal[0] = 0;
    return;

slowly_:
    /* In every version, the library reads only the private words, and changes only the first. */
    copy_.internal[0] = lease_->internal[0], copy_.internal[1] = lease_->internal[1];
    copy_.internal[2] = lease_->internal[2], copy_.internal[3] = lease_->internal[3];
    copy_.internal[4] = lease_->internal[4];
    pindown_finish_unpin(context_, &copy_, is_freed_);
    lease_->internal[0] = copy_.internal[0];
}

#undef PINDOWN_HIT_LOAD_
#undef PINDOWN_HIT_STORE_
#undef PINDOWN_HIT_UNLESS_
#undef PINDOWN_HIT_INLINE_

#ifdef __cplusplus
}
#endif

#endif
