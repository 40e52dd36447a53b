//! Symbolic integers, which stand for sizes that are not known until a request arrives.

use std::collections::HashMap;

/// A whole number times a product of symbols, such as `12`, `B` or `4 * B * s1`.
///
/// Sums cannot be represented. Products are enough to follow the batch through a `Reshape`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SymInt {
    factor: i64,
    /// The symbols in sorted order, so that equal products compare equal. No symbol but [`BATCH`]
    /// depends on the batch size or on a request's values.
    symbols: Vec<u32>,
}

/// The symbol for the batch size.
const BATCH: u32 = 0;
/// Without this limit, a graph that squares a size again and again would exhaust memory.
const MAX_SYMBOLS: usize = 16;

impl SymInt {
    pub const ONE: Self = Self::known(1);

    pub const fn known(factor: i64) -> Self {
        Self { factor, symbols: Vec::new() }
    }

    /// Returns the batch size.
    pub fn batch() -> Self {
        Self { factor: 1, symbols: vec![BATCH] }
    }

    /// Returns the number, or `None` if it depends on a symbol.
    pub fn value(&self) -> Option<i64> {
        self.symbols.is_empty().then_some(self.factor)
    }

    pub fn is_negative(&self) -> bool {
        self.factor < 0
    }

    /// Returns how many times the batch size occurs as a factor.
    pub fn batch_power(&self) -> usize {
        self.symbols.iter().filter(|&&symbol| symbol == BATCH).count()
    }

    /// Whether the batch size is a factor.
    pub fn has_batch(&self) -> bool {
        self.batch_power() > 0
    }

    /// Returns the product, or `None` if it overflows or has too many symbols.
    pub fn checked_mul(&self, other: &Self) -> Option<Self> {
        let factor = self.factor.checked_mul(other.factor)?;
        if factor == 0 {
            return Some(Self::known(0));
        }
        let mut symbols = [&self.symbols[..], &other.symbols].concat();
        symbols.sort_unstable();
        (symbols.len() <= MAX_SYMBOLS).then_some(Self { factor, symbols })
    }

    /// Returns the quotient, provided that there is no remainder whatever the symbols stand for.
    pub fn exact_div(&self, divisor: &Self) -> Option<Self> {
        let mut symbols = self.symbols.clone();
        for symbol in &divisor.symbols {
            let index = symbols.binary_search(symbol).ok()?;
            symbols.remove(index);
        }
        let is_exact = self.factor.checked_rem(divisor.factor)? == 0;
        is_exact.then(|| Self { factor: self.factor / divisor.factor, symbols })
    }

    /// Multiplies all of the sizes, as [`Self::checked_mul`] does.
    pub fn product<'a>(sizes: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        sizes.into_iter().try_fold(Self::ONE, |product, size| product.checked_mul(size))
    }
}

/// Creates the symbols of one graph.
#[derive(Default)]
pub struct SymbolTable {
    last_symbol: u32,
    /// The result of broadcasting each pair of unknown sizes that has met so far.
    broadcasts: HashMap<[SymInt; 2], SymInt>,
}

impl SymbolTable {
    /// Returns a new size of which nothing is known, except that it is the same for every batch.
    pub fn fresh(&mut self) -> SymInt {
        self.last_symbol += 1;
        SymInt { factor: 1, symbols: vec![self.last_symbol] }
    }

    /// Returns the result of broadcasting two unknown sizes. The same pair always gets the same
    /// symbol, so that later rules can see that the results are equal.
    pub fn broadcast(&mut self, pair: [SymInt; 2]) -> SymInt {
        if let Some(result) = self.broadcasts.get(&pair) {
            return result.clone();
        }
        let result = self.fresh();
        self.broadcasts.insert(pair, result.clone());
        result
    }
}
