//! Barriers between the processor and a device, which lies outside the domain of CPU fences.

macro_rules! barriers {
    ($($(#[$meta:meta])* $name:ident: $x86_64:literal, $aarch64:literal;)+) => {$(
        $(#[$meta])*
        #[inline]
        pub fn $name() {
            // SAFETY: a barrier changes no state.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                std::arch::asm!($x86_64, options(nostack, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                std::arch::asm!($aarch64, options(nostack, preserves_flags));
            }
        }
    )+};
}

barriers! {
    /// The device sees earlier stores to memory before later stores, such as a doorbell.
    to_device: "", "dmb oshst";
    /// Later loads and stores follow an earlier load, such as that of a phase bit.
    from_device: "", "dmb oshld";
    /// Earlier stores to write-combining memory leave the processor before later stores.
    flush_writes: "sfence", "dsb st";
    /// Earlier stores precede later ones to write-combining memory, given that a lock was
    /// taken in between. On x86-64 taking it was barrier enough.
    start_writes_locked: "", "dsb st";
}
