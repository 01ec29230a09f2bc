//! What the system calls in one file mean for the hooks.

use std::ffi::c_long;
use std::io::{self, Read, Seek};
use std::mem;
use std::ops::Range;

use super::intercept::{CALLS, drops_pages};
use super::site::{Entrance, Site};
use super::{Hazard, arch, chain};
use crate::monitor::code::{self, Caller, Image, SystemCall};

/// The sites to hook in a file, and the worst that its other calls can do.
#[derive(Default)]
pub(super) struct Judgement {
    pub(super) sites: Vec<Site>,
    pub(super) hazard: Hazard,
}

/// Judges the `mapped` part of `image`, which is at its offsets plus `base`.
pub(super) fn judge(
    image: &mut Image<impl Read + Seek>,
    mapped: Range<usize>,
    base: usize,
) -> io::Result<Judgement> {
    let callers = code::callers(image, mapped)?;
    // Its threads may have tiny stacks, or run while all others are stopped, as Go's and a sanitizer's do.
    let starts_threads = callers.iter().any(|it| makes(it, &[libc::SYS_clone, libc::SYS_clone3]));
    let mut judgement = Judgement::default();
    for caller in &callers {
        let (address, end) = (base.wrapping_add(caller.offset), caller.offset + caller.bytes.len());
        let wanted: Vec<_> =
            caller.calls.iter().filter_map(|it| Some((it.offset, hazard_of(it)?))).collect();
        let (mut entrances, mut padding) = (Vec::new(), Vec::new());
        // A function that ends its thread may have unmapped the stack first.
        if caller.is_function
            && !starts_threads
            && !makes(caller, &[libc::SYS_exit])
            && !wanted.is_empty()
        {
            entrances = arch::entrances(&caller.bytes, address, &caller.entries);
            padding.resize(end.next_multiple_of(16) - end, 0);
            image.read_at(end, &mut padding).unwrap_or_else(|_| padding.clear());
        }
        // From the last, which is nearest to the padding.
        for (offset, hazard) in wanted.into_iter().rev() {
            let (call, rest) = (base.wrapping_add(offset), &caller.bytes[offset - caller.offset..]);
            // Code that is read from memory shows its hooks.
            let is_hooked = |it: &Entrance| matches!(*it, Entrance::Hooked { at, stub } if at == call && chain::behind(stub).is_some());
            if entrances.iter().any(is_hooked) {
                continue;
            }
            let site_of = |entrance: &mut Entrance| match entrance {
                Entrance::Open { at, site } if *at == call => site.take(),
                _ => None,
            };
            let by_padding = || arch::site_by_padding(call, rest, &mem::take(&mut padding));
            match entrances.iter_mut().find_map(site_of).or_else(by_padding) {
                Some(site) => judgement.sites.push(site),
                None => judgement.hazard = judgement.hazard.max(hazard),
            }
        }
    }
    Ok(judgement)
}

fn makes(caller: &Caller, calls: &[c_long]) -> bool {
    caller
        .calls
        .iter()
        .flat_map(|call| call.numbers.iter().flatten())
        .any(|&it| calls.contains(&it.into()))
}

/// What `call` could do if it had no hook. `None` if it needs none.
fn hazard_of(call: &SystemCall) -> Option<Hazard> {
    let advice = call.advice.as_ref();
    let keeps_pages = advice.is_some_and(|all| !all.iter().any(|&it| drops_pages(it as usize)));
    let of_number = |&number: &u32| match c_long::from(number) {
        libc::SYS_madvise if keeps_pages => None,
        libc::SYS_mlockall => None,
        // Its regions end when a hooked call maps the address again.
        libc::SYS_munmap => Some(Hazard::None),
        libc::SYS_madvise | libc::SYS_io_uring_setup | libc::SYS_io_uring_enter => {
            Some(Hazard::Discards)
        }
        number => CALLS.contains(&number).then_some(Hazard::Remaps),
    };
    call.numbers.as_ref().map_or(Some(Hazard::Remaps), |all| all.iter().filter_map(of_number).max())
}
