//! The `despina` binary.

#[global_allocator]
static ALLOCATOR: despina_cli::Allocator = despina_cli::Allocator;

fn main() -> ! {
    despina_cli::main()
}
