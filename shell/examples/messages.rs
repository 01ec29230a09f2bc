//! A producer and a consumer process exchange messages with no copy: only offsets cross the pipe.
//!
//! `cargo run -p pindown --example messages`

use std::error::Error;
use std::io::{self, BufRead, Write};
use std::process::{Command, Stdio};
use std::{env, slice};

use pindown::{Settings, SharedPool};

const MESSAGES: usize = 1000;
const LEN: usize = 4096;

fn produce() -> Result<(), Box<dyn Error>> {
    let mut settings = Settings::default();
    settings.shared_size = Some(8 << 20);
    let pool = SharedPool::create(&format!("messages-{}", std::process::id()), &settings)?;
    let mut consumer = Command::new(env::current_exe()?)
        .arg(pool.descriptor().to_string())
        .stdin(Stdio::piped())
        .spawn()?;
    let mut pipe = consumer.stdin.take().ok_or("no pipe")?;
    for number in 0..MESSAGES {
        let offset = pool.allocate(LEN)?;
        // SAFETY: the block is this process's until its offset is sent.
        unsafe { pool.address(offset, LEN)?.write_bytes(number as u8, LEN) };
        writeln!(pipe, "{offset}")?;
    }
    drop(pipe);
    assert!(consumer.wait()?.success());
    assert_eq!(pool.statistics()?.blocks, 0);
    println!("{MESSAGES} messages arrived, and the consumer freed them all");
    Ok(())
}

fn consume(descriptor: &str) -> Result<(), Box<dyn Error>> {
    let pool = SharedPool::attach(&descriptor.parse()?, &Settings::default())?;
    for (number, line) in io::stdin().lock().lines().enumerate() {
        let offset = line?.parse()?;
        // SAFETY: the producer has finished with the block.
        let message = unsafe { slice::from_raw_parts(pool.address(offset, LEN)?.as_ptr(), LEN) };
        assert!(message.iter().all(|&byte| byte == number as u8));
        pool.free(offset)?;
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    env::args().nth(1).map_or_else(produce, |descriptor| consume(&descriptor))
}
