//! Sizes as products of symbols, one of which is the size of the batch.

/// A whole number times a product of sizes that only a request settles.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Size {
    factor: i64,
    /// Sorted. No symbol but [`BATCH`] depends on the size of the batch or on a request's values.
    symbols: Vec<u32>,
}

const BATCH: u32 = 0;
/// A graph that squares a size again and again would otherwise exhaust memory.
const MAX_SYMBOLS: usize = 16;

impl Size {
    pub const ONE: Self = Self::known(1);

    pub const fn known(factor: i64) -> Self {
        Self { factor, symbols: Vec::new() }
    }

    pub fn batch() -> Self {
        Self { factor: 1, symbols: vec![BATCH] }
    }

    pub fn value(&self) -> Option<i64> {
        self.symbols.is_empty().then_some(self.factor)
    }

    pub fn is_negative(&self) -> bool {
        self.factor < 0
    }

    /// How many times the size of the batch is a factor.
    pub fn batch_power(&self) -> usize {
        self.symbols.iter().filter(|&&symbol| symbol == BATCH).count()
    }

    pub fn has_batch(&self) -> bool {
        self.batch_power() > 0
    }

    pub fn times(&self, other: &Self) -> Option<Self> {
        let factor = self.factor.checked_mul(other.factor)?;
        if factor == 0 {
            return Some(Self::known(0));
        }
        let mut symbols = [&self.symbols[..], &other.symbols].concat();
        symbols.sort_unstable();
        (symbols.len() <= MAX_SYMBOLS).then_some(Self { factor, symbols })
    }

    /// `None` unless it leaves no remainder, whatever the symbols stand for.
    pub fn divided_by(&self, other: &Self) -> Option<Self> {
        let mut symbols = self.symbols.clone();
        for symbol in &other.symbols {
            symbols.remove(symbols.binary_search(symbol).ok()?);
        }
        let is_exact = self.factor.checked_rem(other.factor)? == 0;
        is_exact.then(|| Self { factor: self.factor / other.factor, symbols })
    }

    pub fn product<'a>(sizes: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        sizes.into_iter().try_fold(Self::ONE, |product, size| product.times(size))
    }
}

/// Hands out the symbols of one graph.
#[derive(Default)]
pub struct Symbols {
    last: u32,
}

impl Symbols {
    /// A size of which nothing is known, except that it is the same for any batch.
    pub fn fresh(&mut self) -> Size {
        self.last += 1;
        Size { factor: 1, symbols: vec![self.last] }
    }
}
