//! Counting the mappings, a few hundred at a time.

use std::fs::File;
use std::io::{self, Read};

use crate::system::descriptor::KeptFile;
use crate::system::thread::Uncancellable;

/// How many pages of the list one step reads.
const PAGES: usize = 8;

/// A count that is under way. Mappings that come or go meanwhile may be missed.
#[derive(Debug)]
pub struct Census {
    list: KeptFile,
    count: usize,
}

impl Census {
    /// Starts one, which any thread can go on with. Once the first thread has ended, it fails or counts 0.
    pub fn new() -> io::Result<Self> {
        let _uncancellable = Uncancellable::new();
        Ok(Self { list: File::open("/proc/self/maps").and_then(KeptFile::new)?, count: 0 })
    }

    /// Goes on, and gives the count once it is complete.
    pub fn step(&mut self) -> io::Result<Option<usize>> {
        let (_uncancellable, mut text) = (Uncancellable::new(), vec![0; 4096]);
        for _ in 0..PAGES {
            match self.list.get()?.read(&mut text)? {
                0 => return Ok(Some(self.count)),
                len => self.count += text[..len].iter().filter(|&&byte| byte == b'\n').count(),
            }
        }
        Ok(None)
    }
}
