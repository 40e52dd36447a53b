//! Parses the text of a module. It resolves the names of registers, and gives no meaning to opcodes.

use std::collections::HashMap;

use super::opcode::{Kind, Type};

#[derive(Default)]
pub struct Source<'a> {
    pub version: u32,
    pub target: u32,
    pub variables: Vec<Variable<'a>>,
    pub entries: Vec<Entry<'a>>,
}

#[derive(Default)]
pub struct Entry<'a> {
    pub name: &'a str,
    /// The parameters in their order, and then the variables that the body declares.
    pub variables: Vec<Variable<'a>>,
    pub max_threads: Option<u32>,
    /// The type of each register, by its number.
    pub registers: Vec<Type>,
    pub statements: Vec<Statement<'a>>,
    /// The index of the statement that follows each label.
    pub labels: HashMap<&'a str, usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Param,
    Shared,
    Local,
    /// Constant memory counts as global memory.
    Global,
    Generic,
}

pub struct Variable<'a> {
    pub name: &'a str,
    pub space: Space,
    pub alignment: usize,
    /// It is `None` for the array that stands for dynamic shared memory.
    pub byte_size: Option<usize>,
    pub initial_bytes: Vec<u8>,
}

pub struct Statement<'a> {
    pub line: u32,
    pub guard: Option<Operand<'a>>,
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
}

#[derive(Debug)]
pub enum Operand<'a> {
    Register(usize),
    /// A predicate with `!` before it.
    Negated(usize),
    Immediate(u64),
    /// A variable, a label, a special register, or the sink `_`.
    Symbol(&'a str),
    Address(Box<Operand<'a>>, i64),
    /// `{a, b}`, or the two results `a|b`.
    List(Vec<Operand<'a>>),
}

pub fn module(text: &str) -> Result<Source<'_>, String> {
    let mut parser = Parser { rest: text, token: "", line: 1, scopes: Vec::new() };
    parser.advance();
    parser.module().map_err(|cause| format!("line {}: {cause}", parser.line))
}

struct Parser<'a> {
    /// The next token, which is empty at the end of the text.
    token: &'a str,
    rest: &'a str,
    line: u32,
    scopes: Vec<Scope<'a>>,
}

/// The registers that one pair of braces declares.
#[derive(Default)]
struct Scope<'a> {
    single: HashMap<&'a str, usize>,
    /// For `%r<9>`: the prefix, the first register's number and the count.
    numbered: Vec<(&'a str, usize, usize)>,
}

impl<'a> Parser<'a> {
    fn module(&mut self) -> Result<Source<'a>, String> {
        let mut source = Source::default();
        loop {
            match self.advance() {
                "" if source.version == 0 => return Err("there is no .version".into()),
                "" => return Ok(source),
                ".version" => source.version = number(&self.advance().replace('.', ""))? as u32,
                ".target" => {
                    source.target = number(self.advance().trim_start_matches("sm_"))? as u32
                }
                ".address_size" => self.expect("64")?,
                ".visible" | ".extern" | ".weak" => {}
                ".entry" => source.entries.push(self.entry()?),
                space @ (".shared" | ".global" | ".const") => {
                    let space = if space == ".shared" { Space::Shared } else { Space::Global };
                    source.variables.push(self.variable(space)?);
                    self.expect(";")?;
                }
                other => return Err(format!("`{other}` is not supported")),
            }
        }
    }

    fn entry(&mut self) -> Result<Entry<'a>, String> {
        let mut entry = Entry { name: self.advance(), ..Entry::default() };
        self.expect("(")?;
        while self.accept(".param") {
            entry.variables.push(self.variable(Space::Param)?);
            self.accept(",");
        }
        self.expect(")")?;
        while !self.accept("{") {
            match self.advance() {
                ".maxntid" => {
                    entry.max_threads = Some(self.numbers()?.iter().product::<u64>() as u32)
                }
                ".minnctapersm" | ".maxnreg" => drop(self.numbers()?),
                other => return Err(format!("`{other}` is not supported")),
            }
        }
        self.scopes.push(Scope::default());
        while !self.scopes.is_empty() {
            self.body_item(&mut entry)?;
        }
        Ok(entry)
    }

    fn body_item(&mut self, entry: &mut Entry<'a>) -> Result<(), String> {
        let line = self.line;
        match self.advance() {
            "" => return Err("the text ends inside a kernel".into()),
            "{" => self.scopes.push(Scope::default()),
            "}" => drop(self.scopes.pop()),
            ";" => {}
            ".reg" => self.declare_registers(entry)?,
            ".shared" => entry.variables.push(self.variable(Space::Shared)?),
            ".local" => entry.variables.push(self.variable(Space::Local)?),
            ".pragma" => drop(self.advance()),
            "@" => {
                let guard = Some(self.operand()?);
                let opcode = self.advance();
                entry.statements.push(Statement {
                    line,
                    guard,
                    opcode,
                    operands: self.operands(";")?,
                });
            }
            label if self.accept(":") => {
                if entry.labels.insert(label, entry.statements.len()).is_some() {
                    return Err(format!("the label {label} is defined twice"));
                }
            }
            other if other.starts_with('.') => return Err(format!("`{other}` is not supported")),
            opcode => {
                let operands = self.operands(";")?;
                entry.statements.push(Statement { line, guard: None, opcode, operands });
            }
        }
        Ok(())
    }

    fn declare_registers(&mut self, entry: &mut Entry<'a>) -> Result<(), String> {
        let register_type = self.data_type()?;
        loop {
            let name = self.advance();
            let first = entry.registers.len();
            let count = self.enclosed_number("<", ">")?;
            let scope = self.scopes.last_mut().expect("a body has a scope");
            match count {
                Some(count) => scope.numbered.push((name, first, count)),
                None => drop(scope.single.insert(name, first)),
            }
            entry.registers.resize(first + count.unwrap_or(1), register_type);
            if !self.accept(",") {
                return Ok(());
            }
        }
    }

    fn variable(&mut self, space: Space) -> Result<Variable<'a>, String> {
        let alignment = if self.accept(".align") { number(self.advance())? as usize } else { 1 };
        let element_bytes = self.data_type()?.bytes();
        let name = self.advance();
        let mut byte_size = Some(element_bytes);
        if self.accept("[") {
            byte_size = match self.token {
                "]" => None,
                _ => Some(element_bytes * number(self.advance())? as usize),
            };
            self.expect("]")?;
        }
        let mut initial_bytes = Vec::new();
        if self.accept("=") {
            self.accept("{");
            for value in self.numbers()? {
                initial_bytes.extend(&value.to_le_bytes()[..element_bytes]);
            }
            self.accept("}");
        }
        let alignment = alignment.max(element_bytes);
        Ok(Variable { name, space, alignment, byte_size, initial_bytes })
    }

    fn data_type(&mut self) -> Result<Type, String> {
        let name = self.advance();
        let known = name.strip_prefix('.').and_then(Type::named);
        known.ok_or_else(|| format!("`{name}` is not a supported type"))
    }

    fn operands(&mut self, end: &str) -> Result<Vec<Operand<'a>>, String> {
        let mut operands = Vec::new();
        while !self.accept(end) {
            if !operands.is_empty() {
                self.expect(",")?;
            }
            let mut operand = self.operand()?;
            if self.accept("|") {
                operand = Operand::List(vec![operand, self.operand()?]);
            }
            operands.push(operand);
        }
        Ok(operands)
    }

    fn operand(&mut self) -> Result<Operand<'a>, String> {
        if self.token.starts_with(|first: char| first == '-' || first.is_ascii_digit()) {
            return self.signed_number().map(Operand::Immediate);
        }
        Ok(match self.advance() {
            "{" => Operand::List(self.operands("}")?),
            "!" => match self.operand()? {
                Operand::Register(register) => Operand::Negated(register),
                other => return Err(format!("{other:?} cannot be negated")),
            },
            "[" => {
                let base = Box::new(self.operand()?);
                self.accept("+");
                let offset = if self.token == "]" { 0 } else { self.signed_number()? };
                self.expect("]")?;
                Operand::Address(base, offset as i64)
            }
            name => self.register(name).map_or(Operand::Symbol(name), Operand::Register),
        })
    }

    fn register(&self, name: &str) -> Option<usize> {
        self.scopes.iter().rev().find_map(|scope| {
            let numbered = scope.numbered.iter().find_map(|&(prefix, first, count)| {
                let index: usize = name.strip_prefix(prefix)?.parse().ok()?;
                (index < count).then_some(first + index)
            });
            numbered.or_else(|| scope.single.get(name).copied())
        })
    }

    fn enclosed_number(&mut self, open: &str, close: &str) -> Result<Option<usize>, String> {
        if !self.accept(open) {
            return Ok(None);
        }
        let value = number(self.advance())?;
        self.expect(close)?;
        Ok(Some(value as usize))
    }

    fn numbers(&mut self) -> Result<Vec<u64>, String> {
        let mut values = vec![self.signed_number()?];
        while self.accept(",") {
            values.push(self.signed_number()?);
        }
        Ok(values)
    }

    fn signed_number(&mut self) -> Result<u64, String> {
        let is_negative = self.accept("-");
        let value = number(self.advance())?;
        Ok(if is_negative { value.wrapping_neg() } else { value })
    }

    fn accept(&mut self, token: &str) -> bool {
        let is_next = self.token == token;
        if is_next {
            self.advance();
        }
        is_next
    }

    fn expect(&mut self, token: &str) -> Result<(), String> {
        if self.accept(token) {
            Ok(())
        } else {
            Err(format!("expected `{token}`, not `{}`", self.token))
        }
    }

    /// Returns the next token, and reads the one after it.
    fn advance(&mut self) -> &'a str {
        self.skip_blanks();
        let (token, rest) = self.rest.split_at(token_length(self.rest));
        self.rest = rest;
        std::mem::replace(&mut self.token, token)
    }

    fn skip_blanks(&mut self) {
        loop {
            let length = match self.rest.as_bytes() {
                [b'\n', ..] => {
                    self.line += 1;
                    1
                }
                [b' ' | b'\t' | b'\r', ..] => 1,
                [b'/', b'/', ..] => self.rest.find('\n').unwrap_or(self.rest.len()),
                _ => return,
            };
            self.rest = &self.rest[length..];
        }
    }
}

fn token_length(text: &str) -> usize {
    let bytes = text.as_bytes();
    if bytes.first() == Some(&b'"') {
        return text[1..].find('"').map_or(text.len(), |end| end + 2);
    }
    let mut length = 0;
    loop {
        length += match bytes[length..] {
            // An opcode keeps its dots, but `.reg.b32` is two directives.
            [b'.', ..] if length > 0 && bytes[0] == b'.' => break,
            [b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'_' | b'$' | b'%' | b'.', ..] => 1,
            [b':', b':', ..] => 2,
            _ => break,
        };
    }
    if length > 0 { length } else { text.chars().next().map_or(0, char::len_utf8) }
}

/// Reads an integer, or the bits of a float in the form `0f3F800000` or `0d…`.
fn number(token: &str) -> Result<u64, String> {
    let digits = token.trim_end_matches('U');
    let value = match digits.as_bytes() {
        [b'0', b'x' | b'X' | b'f' | b'F' | b'd' | b'D', ..] => {
            u64::from_str_radix(&digits[2..], 16)
        }
        [b'0', b'b' | b'B', ..] => u64::from_str_radix(&digits[2..], 2),
        [b'0', ..] => u64::from_str_radix(digits, 8),
        _ => digits.parse(),
    };
    value.map_err(|_| format!("`{token}` is not a supported number"))
}

impl Entry<'_> {
    pub fn is_predicate(&self, operand: &Operand) -> bool {
        matches!(operand, &Operand::Register(number) if self.registers[number].kind == Kind::Predicate)
    }
}

impl Operand<'_> {
    /// Calls `visit` with each register, number and symbol in the operand.
    pub fn for_each_leaf(&self, visit: &mut impl FnMut(&Self)) {
        match self {
            Self::Address(base, _) => base.for_each_leaf(visit),
            Self::List(items) => items.iter().for_each(|item| item.for_each_leaf(visit)),
            leaf => visit(leaf),
        }
    }

    /// Returns the items of a list, or else the operand alone.
    pub fn items(&self) -> &[Self] {
        match self {
            Self::List(items) => items,
            single => std::slice::from_ref(single),
        }
    }
}
