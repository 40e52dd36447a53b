//! Cuts rows into tiles, and turns a tile's height into a constant so that its loops unroll.

/// Returns the first row and the height of each tile. The heights are nearly equal, since a low
/// tile wastes most of what it loads.
#[inline(always)]
pub fn tiles(rows: usize, max_height: usize) -> impl ExactSizeIterator<Item = (usize, usize)> {
    let count = rows.div_ceil(max_height);
    let height = rows / count.max(1);
    let taller_tiles = rows % count.max(1);
    (0..count).map(move |tile| {
        (tile * height + tile.min(taller_tiles), height + usize::from(tile < taller_tiles))
    })
}

/// Runs an expression with `height` as a constant. The heights that it may have are 1 to 6, unless
/// they are listed.
macro_rules! with_height {
    ($height:expr, |$constant:ident| $body:expr) => {
        with_height!($height, [1, 2, 3, 4, 5, 6], |$constant| $body)
    };
    ($height:expr, [$($value:literal),*], |$constant:ident| $body:expr) => {
        match $height {
            $($value => {
                const $constant: usize = $value;
                $body
            })*
            _ => unreachable!("no tile is that high"),
        }
    };
}
pub(super) use with_height;

/// Runs a block for each of some constants. The compiler would leave so long a loop rolled, and
/// would then work out each turn's shifts and offsets at run time.
macro_rules! unrolled {
    ($name:ident in [$($value:literal),*] $body:block) => {$({
        let $name: usize = $value;
        $body
    })*};
}
pub(super) use unrolled;
