//! A fork costs the parent no data, and gives the child nothing of the parent's.

use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use pindown::{Access, Backend, CacheError, Context, DeviceError, Monitor, Registrar};
use pindown_tests::{
    Buffer, in_child, is_monitored, isolated, needs, numbering, on_real_devices, patiently,
    settings,
};

on_real_devices!(
    forking_while_threads_pin_and_unmap,
    a_child_cannot_register_with_its_parents_device,
    a_child_that_closes_everything_leaves_the_parents_keys_alone
);

fn forking_while_threads_pin_and_unmap(backend: Backend) {
    needs!(Userfaultfd);
    for monitor in [Monitor::Userfaultfd, Monitor::Hooks, Monitor::Both] {
        let (settings, buffer, is_over) =
            (settings(backend, monitor), Buffer::new(1), AtomicBool::new(false));
        let context = Context::open(&settings).unwrap();
        let churn = || {
            while !is_over.load(Relaxed) {
                let buffer = Buffer::new(1);
                (0..2).for_each(|_| drop(patiently(|| buffer.pin(&context))));
            }
        };
        let child = || {
            assert_eq!(buffer.pin(&context).unwrap_err(), CacheError::Inherited);
            context.invalidate(buffer.at(0), 1);
            assert!(is_monitored(&numbering(&settings), &buffer));
        };
        let round = |_| {
            let lease = buffer.pin(&context).unwrap();
            // SAFETY: the command is a C string.
            in_child(child)
                && unsafe { libc::system(c"true".as_ptr()) } == 0
                && buffer.receives(&context, lease.keys()).unwrap()
        };
        let lease = buffer.pin(&context).unwrap();
        let is_sound = thread::scope(|scope| {
            let _threads = [scope.spawn(churn), scope.spawn(churn)];
            let result = scope.spawn(|| (0..10).all(round)).join();
            is_over.store(true, Relaxed);
            result
        });
        assert!(is_sound.unwrap() && buffer.receives(&context, lease.keys()).unwrap());
    }
}

fn a_child_that_closes_everything_leaves_the_parents_keys_alone(backend: Backend) {
    needs!(Userfaultfd);
    let (settings, buffer) = (settings(backend, Monitor::Auto), Buffer::new(1));
    let context = Context::open(&settings).unwrap();
    let owned = buffer.pin(&context).unwrap().into_owned().unwrap();
    // Invalid and leased: in the parent, this lease's drop would deregister.
    context.invalidate(buffer.at(0), 1);
    let keys = [owned.keys(), buffer.pin(&context).unwrap().keys()];
    let mut inherited = Some((context, owned));
    assert!(in_child(|| {
        let (context, owned) = inherited.take().unwrap();
        drop(owned);
        context.close().unwrap();
        let own = Context::open(&settings).unwrap();
        assert!(buffer.receives(&own, buffer.pin(&own).unwrap().keys()).unwrap());
    }));
    let (context, _owned) = inherited.unwrap();
    assert!(keys.iter().all(|&keys| buffer.receives(&context, keys).unwrap()));
}

/// Rust's threads take a lock of the whole process as they start and end.
#[test]
fn a_child_can_open_a_context_though_threads_were_starting_at_the_fork() {
    needs!(Userfaultfd);
    isolated(|| {
        let (settings, is_over) =
            (settings(Backend::Auto, Monitor::Userfaultfd), AtomicBool::new(false));
        let start_threads = || {
            while !is_over.load(Relaxed) {
                [(); 40]
                    .map(|()| thread::spawn(|| ()))
                    .into_iter()
                    .for_each(|it| it.join().unwrap());
            }
        };
        let child = || {
            // SAFETY: it only brings the child's deadline forward.
            unsafe { libc::alarm(10) };
            std::mem::forget(numbering(&settings));
        };
        let all_opened = thread::scope(|scope| {
            let _threads = [scope.spawn(start_threads), scope.spawn(start_threads)];
            let all_opened = (0..200).all(|_| in_child(child));
            is_over.store(true, Relaxed);
            all_opened
        });
        assert!(all_opened);
    });
}

#[test]
fn the_parent_can_close_and_unmap_while_a_child_lives_even_after_a_raw_clone() {
    needs!(Userfaultfd);
    isolated(|| {
        // SAFETY: the children make only system calls and a pin, which does not allocate.
        let ways: [fn() -> i32; 2] = [
            || unsafe { libc::fork() },
            || unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) as i32 },
        ];
        for fork in ways {
            let (context, buffer) =
                (numbering(&settings(Backend::Auto, Monitor::Userfaultfd)), Buffer::new(1));
            drop((
                buffer.pin(&context).unwrap(),
                context.pin_persistent(buffer.at(0), 1, Default::default()).unwrap(),
            ));
            assert!(context.lookup(buffer.at(0), 1, Default::default()).unwrap().is_some());
            drop(context.pin(buffer.at(0), 1, Default::default()).unwrap());
            let (mut from_parent, mut to_child) = std::io::pipe().unwrap();
            let child = fork();
            if child == 0 {
                let has_key = context.pin(buffer.at(0), 1, Default::default()).is_ok();
                drop(to_child);
                // SAFETY: it ends the child.
                unsafe {
                    libc::_exit((has_key || from_parent.read_exact(&mut [0]).is_err()).into())
                };
            }
            drop((context, buffer));
            to_child.write_all(&[0]).unwrap();
            let mut status = -1;
            // SAFETY: it is our child.
            assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        }
    });
}

#[test]
fn under_a_kernel_that_does_not_copy_a_fork_invalidates_everything() {
    isolated(|| {
        let (settings, buffer) = (settings(Backend::Auto, Monitor::Manual), Buffer::new(1));
        // SAFETY: it only makes the kernel give its version as 2.6, which must not matter.
        unsafe { libc::personality(0x0002_0000) };
        let modern = numbering(&settings);
        pindown_tests::forbid_populating();
        let old = numbering(&settings);
        let keys = || [&modern, &old].map(|context| buffer.pin(context).unwrap().keys().lkey);
        assert_eq!([keys(), keys()], [[0, 0]; 2]);
        assert!(in_child(|| ()));
        assert_eq!(keys(), [0, 1]);
    });
}

#[test]
#[cfg(feature = "verbs")]
#[ignore = "needs an RDMA device: tests/run devices"]
fn libibverbs_protection_extends_to_a_new_mapping_at_an_old_address() {
    pindown_tests::isolated_with(&[("RDMAV_FORK_SAFE", "1")], || {
        let (context, buffer) =
            (Context::open(&settings(Backend::Verbs, Monitor::Auto)).unwrap(), Buffer::new(1));
        // SAFETY: `msync` only checks the range.
        let is_hidden = || {
            in_child(|| {
                // SAFETY: it only checks the range.
                assert_ne!(unsafe { libc::msync(buffer.at(0).cast(), 1, libc::MS_ASYNC) }, 0)
            })
        };
        let old = buffer.pin(&context).unwrap();
        buffer.replace();
        let new = buffer.pin(&context).unwrap();
        assert!(is_hidden());
        drop(old);
        assert!(is_hidden() && buffer.receives(&context, new.keys()).unwrap());
    });
}

fn a_child_cannot_register_with_its_parents_device(backend: Backend) {
    let (context, buffer) =
        (Context::open(&settings(backend, Monitor::None)).unwrap(), Buffer::new(1));
    let register = || context.device().register(buffer.span(0, 1), Access::empty());
    assert!(in_child(|| assert_eq!(register(), Err(DeviceError::Other(libc::ECHILD)))));
}
