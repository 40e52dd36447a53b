//! The parts of an opcode such as `cvt.rn.f16.f32`: a name, modifiers and types.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Type {
    pub kind: Kind,
    pub bits: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The unsigned and the untyped integers.
    Unsigned,
    Signed,
    Float,
    /// `f16x2`.
    HalfPair,
    /// A register holds a predicate as 32 equal bits.
    Predicate,
}

impl Type {
    pub fn named(name: &str) -> Option<Self> {
        let (kind, bits) = match name.split_at_checked(1)? {
            ("p", "red") => (Kind::Predicate, "32"),
            ("f", "16x2") => (Kind::HalfPair, "32"),
            ("f", bits @ ("16" | "32" | "64")) => (Kind::Float, bits),
            ("b" | "u", bits @ ("8" | "16" | "32" | "64")) => (Kind::Unsigned, bits),
            ("s", bits @ ("8" | "16" | "32" | "64")) => (Kind::Signed, bits),
            _ => return None,
        };
        Some(Self { kind, bits: bits.parse().ok()? })
    }

    pub fn bytes(self) -> usize {
        self.bits as usize / 8
    }

    pub fn is_float(self) -> bool {
        matches!(self.kind, Kind::Float | Kind::HalfPair)
    }

    /// Returns the number that the low bits of a register mean in this type. Every instruction
    /// ignores the bits above its type's, so none has to clear them.
    pub fn integer(self, raw: u64) -> i128 {
        let unused = 64 - self.bits;
        match self.kind {
            Kind::Signed => i128::from((raw << unused) as i64 >> unused),
            _ => i128::from(raw << unused >> unused),
        }
    }

    /// Limits a number to this integer type's range.
    pub fn saturate(self, value: i128) -> i128 {
        match self.kind {
            Kind::Signed => value.clamp(-1 << (self.bits - 1), (1 << (self.bits - 1)) - 1),
            _ => value.clamp(0, (1 << self.bits) - 1),
        }
    }
}

/// A decoder takes each modifier that it understands. One that is left makes the opcode unknown.
pub struct Opcode<'a> {
    pub name: &'a str,
    pub types: Vec<Type>,
    modifiers: Vec<&'a str>,
}

impl<'a> Opcode<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut parts = text.split('.');
        let name = parts.next().unwrap_or_default();
        let mut opcode = Self { name, types: Vec::new(), modifiers: Vec::new() };
        for part in parts {
            match Type::named(part) {
                Some(named) => opcode.types.push(named),
                None => opcode.modifiers.push(part),
            }
        }
        opcode
    }

    pub fn take(&mut self, modifier: &str) -> bool {
        self.take_one_of(&[modifier]).is_some()
    }

    pub fn take_one_of(&mut self, choices: &[&str]) -> Option<&'a str> {
        let index = self.modifiers.iter().position(|modifier| choices.contains(modifier))?;
        Some(self.modifiers.remove(index))
    }

    pub fn is_understood(&self) -> bool {
        self.modifiers.is_empty()
    }
}

/// What an instruction computes in one lane, from the bits of its sources.
pub type LaneFunction = Box<dyn Fn([u64; 4]) -> u64 + Send + Sync>;

pub fn lane_function(
    function: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static,
) -> Option<LaneFunction> {
    Some(Box::new(function))
}

pub fn predicate(is_true: bool) -> u64 {
    if is_true { u64::MAX } else { 0 }
}
