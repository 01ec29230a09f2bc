//! QEMU's PC: booting, the serial port, and the way out.
#![allow(unsafe_code, reason = "talks to the hardware")]

use core::arch::{asm, global_asm};
use core::fmt::{self, Write};

global_asm!(include_str!("boot.s"), options(att_syntax));

fn write_port(port: u16, byte: u8) {
    // SAFETY: both ports that are used belong to devices that touch no memory.
    unsafe { asm!("out dx, al", in("dx") port, in("al") byte, options(nomem, nostack)) };
}

pub struct Serial;

impl Write for Serial {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().for_each(|byte| write_port(0x3F8, byte));
        Ok(())
    }
}

/// QEMU ends with twice `status` and one more.
pub fn exit(status: u8) -> ! {
    loop {
        write_port(0xF4, status);
    }
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    let _ = writeln!(Serial, "{info}");
    exit(1)
}
