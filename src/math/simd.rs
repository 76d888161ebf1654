//! Picks the instruction set at run time.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, Ordering};

/// The instruction sets that the hot paths are built for. All of them give the same bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Isa {
    /// The target's baseline, which on 64-bit Arm includes NEON.
    Portable,
    /// AVX2 and F16C.
    Avx2,
    /// AVX-512 with VNNI and IFMA: Ice Lake, Zen 4 and later.
    Avx512,
}

const ALL: [Isa; 3] = [Isa::Portable, Isa::Avx2, Isa::Avx512];

static CURRENT: LazyLock<AtomicU8> = LazyLock::new(|| AtomicU8::new(Isa::best() as u8));

impl Isa {
    fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            let wide = has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
            if wide && has!("avx512vnni") && has!("avx512ifma") {
                return Self::Avx512;
            }
            if has!("avx2") && has!("f16c") {
                return Self::Avx2;
            }
        }
        Self::Portable
    }

    /// Those that this CPU has, slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        ALL.into_iter().filter(|&isa| isa <= Self::best())
    }

    /// The one in use, which this CPU always has.
    #[inline]
    pub fn current() -> Self {
        ALL[usize::from(CURRENT.load(Ordering::Relaxed))]
    }

    /// Makes the whole process use no more than this one: for tests and benchmarks.
    pub fn limit_to(self) {
        CURRENT.store(self.min(Self::best()) as u8, Ordering::Relaxed);
    }
}

/// Defines a function whose body is compiled once for each [`Isa`]. Floats keep their order of operations, so the
/// results are identical. What the body calls in its loops must be `#[inline(always)]`.
macro_rules! vectorised {
    ($(#[$attribute:meta])* $visibility:vis fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block) => {
        $(#[$attribute])*
        $visibility fn $name($($argument: $type),*) $(-> $result)? {
            #[inline(always)]
            fn body($($argument: $type),*) $(-> $result)? $body

            #[cfg(target_arch = "x86_64")]
            {
                #[target_feature(enable = "avx2")]
                fn avx2($($argument: $type),*) $(-> $result)? {
                    body($($argument),*)
                }
                #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
                fn avx512($($argument: $type),*) $(-> $result)? {
                    body($($argument),*)
                }
                match $crate::math::Isa::current() {
                    // SAFETY: `current` names only what the CPU has.
                    $crate::math::Isa::Avx512 => return unsafe { avx512($($argument),*) },
                    // SAFETY: as above.
                    $crate::math::Isa::Avx2 => return unsafe { avx2($($argument),*) },
                    $crate::math::Isa::Portable => {}
                }
            }
            body($($argument),*)
        }
    };
}

pub(crate) use vectorised;
