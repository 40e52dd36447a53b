//! The `despina` binary.

/// A request makes dozens of small allocations, which cost less here than in the system's.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ! {
    despina_cli::main()
}
