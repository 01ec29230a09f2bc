/* The hit of pindown_pin and pindown_unpin, for the compiler to inline. pindown.h includes this file,
 * unless PINDOWN_NO_INLINE is defined. Nothing in it is for programs to use.
 *
 * It reads the library's own data, in the layout of one version. With a later library that has another,
 * every call goes to the library. It repeats core/src/cache/lock_free.rs, which has the reasons for
 * each step and each ordering. */
#ifndef PINDOWN_HIT_H
#define PINDOWN_HIT_H

#ifdef __cplusplus
extern "C" {
#endif

#define PINDOWN_HIT_VERSION_ 1u
#define PINDOWN_HIT_LOAD_(place, order) __atomic_load_n(&(place), __ATOMIC_##order)
#define PINDOWN_HIT_STORE_(place, value, order) __atomic_store_n(&(place), value, __ATOMIC_##order)
#define PINDOWN_HIT_UNLIKELY_(condition) __builtin_expect(!!(condition), 0)
/* The library has the definition that a pointer to the function points to. */
#define PINDOWN_HIT_INLINE_ extern __inline__ __attribute__((__gnu_inline__, __always_inline__))

struct pindown_slot_ {
    uint32_t id, generation;
};

struct pindown_reader_ {
    struct pindown_slot_ slots[16];
    size_t opened, hits, rest[14];
};

struct pindown_region_ {
    size_t state, start, length;
    pindown_keys keys;
    size_t check[2];
};

struct pindown_gate_ {
    size_t drained, reviewed;
};

/* The start of a context. Its first two fields are the same in every later version. */
struct __attribute__((__may_alias__)) pindown_layout_ {
    uint64_t version, id;
    const size_t *directory;
    struct pindown_reader_ *readers;
    size_t reader_count;
    const struct pindown_gate_ *gate;
    const size_t *journal_head, *canary;
    const uint32_t *index;
    size_t index_mask;
    const struct pindown_region_ *regions;
};

PINDOWN_HIT_INLINE_ int pindown_pin(pindown *context_, const void *address_, size_t length_,
                                    uint32_t access_, pindown_lease *out_)
{
    const struct pindown_layout_ *cache_ = (const struct pindown_layout_ *)(void *)context_;
    const struct pindown_gate_ *gate_;
    const struct pindown_region_ *region_;
    struct pindown_reader_ *reader_;
    struct pindown_slot_ *slot_;
    size_t thread_, number_, hits_, start_, size_, offset_;
    uint32_t id_;
    /* The flags that rule a region out: it lacks a right, has one too many, or needs more than this hit. */
    const uint32_t asked_ = access_ | (access_ & 12u ? 1u : 0u), remote_ = asked_ & 14u;
    const size_t conflicts_ =
        (asked_ & 15u) | (~asked_ & 16u) | (remote_ ? (14u & ~remote_) << 4 : 0x100u) | 0x9E00u;

    if (PINDOWN_HIT_UNLIKELY_(!cache_ || !out_ || access_ > 31u || cache_->version != PINDOWN_HIT_VERSION_))
        return pindown_finish_pin(context_, address_, length_, access_, out_, NULL);
    /* Volatile, since a user-level thread may have moved to another thread since its last call. */
#ifdef __x86_64__
    __asm__ __volatile__("mov{q %%fs:0, %0| %0, qword ptr fs:0}" : "=r"(thread_));
#else
    __asm__ __volatile__("mrs %0, tpidr_el0" : "=r"(thread_));
#endif
    number_ = PINDOWN_HIT_LOAD_(cache_->directory[(uint32_t)thread_ * 0x9E3779B9u >> 20], RELAXED) - thread_ * 128;
    gate_ = cache_->gate;
    if (PINDOWN_HIT_UNLIKELY_(
            number_ >= cache_->reader_count ||
            PINDOWN_HIT_LOAD_(gate_->reviewed, ACQUIRE) != PINDOWN_HIT_LOAD_(*cache_->canary, RELAXED) ||
            PINDOWN_HIT_LOAD_(gate_->drained, ACQUIRE) != PINDOWN_HIT_LOAD_(*cache_->journal_head, RELAXED)))
        return pindown_finish_pin(context_, address_, length_, access_, out_, NULL);
    reader_ = &cache_->readers[number_];
    hits_ = PINDOWN_HIT_LOAD_(reader_->hits, RELAXED);
    slot_ = &reader_->slots[hits_ % 16];
    if (PINDOWN_HIT_UNLIKELY_(PINDOWN_HIT_LOAD_(slot_->id, ACQUIRE) != 0xFFFFFFFFu))
        return pindown_finish_pin(context_, address_, length_, access_, out_, NULL);

    id_ = PINDOWN_HIT_LOAD_(cache_->index[(size_t)address_ >> 12 & cache_->index_mask], ACQUIRE);
    region_ = &cache_->regions[id_];
    PINDOWN_HIT_STORE_(slot_->id, id_, RELEASE);
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    if (PINDOWN_HIT_UNLIKELY_(PINDOWN_HIT_LOAD_(region_->state, ACQUIRE) & conflicts_))
        return pindown_finish_pin(context_, address_, length_, access_, out_, slot_);
    start_ = PINDOWN_HIT_LOAD_(region_->start, RELAXED);
    size_ = PINDOWN_HIT_LOAD_(region_->length, RELAXED);
    offset_ = (size_t)address_ - start_;
    if (PINDOWN_HIT_UNLIKELY_(offset_ > size_ || length_ - 1 >= size_ - offset_))
        return pindown_finish_pin(context_, address_, length_, access_, out_, slot_);
    PINDOWN_HIT_STORE_(reader_->hits, hits_ + 1, RELAXED);

    out_->keys = region_->keys;
    out_->region_start = (void *)start_;
    out_->region_length = size_;
    out_->internal[0] = cache_->id;
    out_->internal[1] = (size_t)slot_;
    out_->internal[2] = (size_t)region_;
    out_->internal[3] = PINDOWN_HIT_LOAD_(slot_->generation, RELAXED);
    out_->internal[4] = 0;
    return 0;
}

PINDOWN_HIT_INLINE_ void pindown_unpin(pindown *context_, pindown_lease *lease_)
{
    const struct pindown_layout_ *cache_ = (const struct pindown_layout_ *)(void *)context_;
    const struct pindown_region_ *region_;
    struct pindown_slot_ *slot_;
    uint32_t generation_;

    if (PINDOWN_HIT_UNLIKELY_(!cache_ || !lease_ || cache_->version != PINDOWN_HIT_VERSION_ ||
                              lease_->internal[0] != cache_->id)) {
        pindown_finish_unpin(context_, lease_, 0);
        return;
    }
    slot_ = (struct pindown_slot_ *)lease_->internal[1];
    region_ = (const struct pindown_region_ *)lease_->internal[2];
    generation_ = PINDOWN_HIT_LOAD_(slot_->generation, RELAXED);
    /* It differs after a release, and for a lease that is counted in its region. */
    if (PINDOWN_HIT_UNLIKELY_(lease_->internal[3] != generation_)) {
        pindown_finish_unpin(context_, lease_, 0);
        return;
    }
    PINDOWN_HIT_STORE_(slot_->generation, generation_ + 1, RELAXED);
    PINDOWN_HIT_STORE_(slot_->id, 0xFFFFFFFFu, RELEASE);
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    if (PINDOWN_HIT_UNLIKELY_(PINDOWN_HIT_LOAD_(region_->state, ACQUIRE) & 0x3000u))
        pindown_finish_unpin(context_, lease_, 1);
    else
        lease_->internal[0] = 0;
}

#undef PINDOWN_HIT_LOAD_
#undef PINDOWN_HIT_STORE_
#undef PINDOWN_HIT_UNLIKELY_
#undef PINDOWN_HIT_INLINE_

#ifdef __cplusplus
}
#endif

#endif
