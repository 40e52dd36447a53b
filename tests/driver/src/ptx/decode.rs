//! Turns the statements of a kernel into instructions that a warp can run.

use std::collections::HashMap;

use super::{
    Outcome, async_copy,
    block::Block,
    collective, float, integer,
    layout::{self, SPECIAL_REGISTERS, Storage},
    memory, mma,
    opcode::{Kind, LaneFunction, Opcode, Type, lane_function, predicate},
    parse::{Entry, Operand, Statement, Variable},
    registers::{LANES, Mask, Register, each_lane, lanes},
    vectorised,
    warp::Warp,
};

pub struct Kernel {
    pub name: String,
    /// The limit of `.maxntid`.
    pub max_threads: Option<u32>,
    pub storage: Storage,
    pub(super) instructions: Vec<Instruction>,
    /// The place of each instruction in an order where the paths of a branch come before their join.
    pub(super) ranks: Vec<u32>,
    pub(super) rows: usize,
    pub(super) constants: HashMap<u64, Register>,
}

pub struct Instruction {
    pub step: Step,
    pub guard: Option<Condition>,
    pub line: u32,
}

#[derive(Clone, Copy)]
pub struct Condition {
    pub predicate: Register,
    pub is_negated: bool,
}

pub enum Step {
    /// Each lane acts alone.
    Lanes(Action),
    /// The action waits for other lanes of the warp.
    Together(Members, Action),
    /// `bar.warp.sync`, with its mask.
    WarpBarrier(Register),
    BlockBarrier,
    Branch(usize),
    Exit,
}

#[derive(Clone, Copy)]
pub enum Members {
    /// An `.aligned` instruction needs all 32 lanes.
    WholeWarp,
    /// A register has the mask. Lanes that have exited are not waited for.
    Named(Register),
}

/// Does the work of an instruction in the lanes of a mask.
pub type Action = Box<dyn Fn(&mut Warp, &mut Block, Mask) -> Outcome + Send + Sync>;

pub fn action(
    work: impl Fn(&mut Warp, &mut Block, Mask) -> Outcome + Send + Sync + 'static,
) -> Option<Action> {
    Some(Box::new(work))
}

pub fn kernel(entry: &Entry, variables: &[Variable]) -> Result<Kernel, String> {
    let (places, rows) = layout::assign_rows(entry);
    let (storage, addresses) = layout::place_variables(entry, variables);
    let parameter_bytes = storage.parameter_bytes();
    let mut decoder =
        Decoder { entry, places, addresses, parameter_bytes, rows, constants: HashMap::new() };
    let mut instructions = Vec::with_capacity(entry.statements.len() + 1);
    for statement in &entry.statements {
        let Statement { line, opcode, .. } = statement;
        let unknown =
            || format!("line {line}: `{opcode}` is not supported, or not with these operands");
        instructions.push(decoder.instruction(statement).ok_or_else(unknown)?);
    }
    let line = instructions.last().map_or(0, |last| last.line);
    instructions.push(Instruction { step: Step::Exit, guard: None, line });
    Ok(Kernel {
        name: entry.name.to_owned(),
        max_threads: entry.max_threads,
        storage,
        ranks: reverse_postorder(&instructions),
        instructions,
        rows: decoder.rows as usize,
        constants: decoder.constants,
    })
}

/// Each method returns `None` for what it does not support.
pub struct Decoder<'a> {
    pub entry: &'a Entry<'a>,
    places: Vec<Register>,
    addresses: HashMap<&'a str, u64>,
    parameter_bytes: usize,
    rows: u32,
    constants: HashMap<u64, Register>,
}

impl Decoder<'_> {
    fn instruction(&mut self, statement: &Statement) -> Option<Instruction> {
        let mut opcode = Opcode::new(statement.opcode);
        let step = self.step(&mut opcode, statement)?;
        let guard = match &statement.guard {
            Some(guard) => Some(self.condition(guard)?),
            None => None,
        };
        opcode.is_understood().then_some(Instruction { step, guard, line: statement.line })
    }

    fn step(&mut self, opcode: &mut Opcode, statement: &Statement) -> Option<Step> {
        let operands = statement.operands.as_slice();
        let action = match (opcode.name, operands) {
            ("bra", [Operand::Symbol(label)]) => {
                opcode.take("uni");
                return self.entry.labels.get(label).copied().map(Step::Branch);
            }
            ("ret" | "exit", []) => return Some(Step::Exit),
            ("bar" | "barrier" | "shfl" | "vote" | "redux", _) => {
                return collective::decode(self, opcode, operands);
            }
            ("mma" | "ldmatrix", _) => {
                return Some(Step::Together(
                    Members::WholeWarp,
                    mma::decode(self, opcode, operands)?,
                ));
            }
            ("ld" | "st" | "atom" | "red", _) => memory::decode(self, opcode, operands),
            ("prefetch", [address]) => memory::prefetch(self, opcode, address),
            ("cp", _) => async_copy::decode(self, opcode, operands),
            ("trap", []) => action(|_, _, _| {
                super::fault(crate::status::Status::LaunchFailed, "it ran `trap`".into())
            }),
            ("mov", [Operand::List(parts), whole]) => {
                self.unpack(*opcode.types.first()?, parts, whole)
            }
            (_, [result, sources @ ..]) => {
                self.arithmetic(opcode, statement.opcode, result, sources)
            }
            _ => None,
        };
        action.map(Step::Lanes)
    }

    /// Decodes an instruction with one result, which depends only on registers of the same lane.
    fn arithmetic(
        &mut self,
        opcode: &mut Opcode,
        text: &str,
        result: &Operand,
        sources: &[Operand],
    ) -> Option<Action> {
        let of = *opcode.types.first()?;
        let mut registers = Vec::new();
        for source in sources.iter().flat_map(Operand::items) {
            registers.push(match source {
                &Operand::Immediate(value) if of.kind == Kind::Predicate => {
                    self.constant(predicate(value != 0))
                }
                _ => self.register(source)?,
            });
        }
        let result = self.register(result)?;
        let function = define(opcode, registers.len()).filter(|_| registers.len() <= 4)?;
        vectorised::decode(text, result, &registers)
            .or_else(|| lane_by_lane(function, result, registers))
    }

    /// Decodes `mov {a, b}, whole`.
    fn unpack(&mut self, of: Type, parts: &[Operand], whole: &Operand) -> Option<Action> {
        let whole = self.register(whole)?;
        let parts = self.registers(parts)?;
        let part_bits = of.bits as usize / parts.len();
        action(move |warp, _, mask| {
            for (index, &part) in parts.iter().enumerate() {
                let start = index * part_bits;
                let words = warp.registers.row(if start < 32 { whole } else { whole.high() });
                let values = each_lane(|lane| words[lane] >> (start % 32));
                warp.registers.set_row(part, mask, &values);
            }
            Ok(())
        })
    }

    /// Returns the row that holds a register, a number or the address of a variable.
    pub fn register(&mut self, operand: &Operand) -> Option<Register> {
        match *operand {
            Operand::Register(number) => Some(self.places[number]),
            Operand::Immediate(value) => Some(self.constant(value)),
            Operand::Symbol("WARP_SZ") => Some(self.constant(LANES as u64)),
            Operand::Symbol("_") => Some(self.new_wide_row()),
            Operand::Symbol(name) => {
                match SPECIAL_REGISTERS.iter().position(|&special| special == name) {
                    Some(row) => Some(Register { row: row as u32, is_wide: false }),
                    None => self.addresses.get(name).copied().map(|address| self.constant(address)),
                }
            }
            _ => None,
        }
    }

    pub fn registers(&mut self, operands: &[Operand]) -> Option<Vec<Register>> {
        operands.iter().map(|operand| self.register(operand)).collect()
    }

    /// Returns where `[parameter+offset]` lies, if an aligned load of that size is within bounds.
    pub fn parameter_offset(&self, operand: &Operand, byte_size: usize) -> Option<usize> {
        let Operand::Address(base, offset) = operand else { return None };
        let Operand::Symbol(name) = **base else { return None };
        let start = usize::try_from(*self.addresses.get(name)? as i64 + offset).ok()?;
        (start.is_multiple_of(byte_size) && start + byte_size <= self.parameter_bytes)
            .then_some(start)
    }

    pub fn condition(&mut self, operand: &Operand) -> Option<Condition> {
        Some(match *operand {
            Operand::Negated(number) => {
                Condition { predicate: self.places[number], is_negated: true }
            }
            _ => Condition { predicate: self.register(operand)?, is_negated: false },
        })
    }

    pub fn constant(&mut self, value: u64) -> Register {
        if let Some(&register) = self.constants.get(&value) {
            return register;
        }
        let register = self.new_wide_row();
        self.constants.insert(value, register);
        register
    }

    fn new_wide_row(&mut self) -> Register {
        self.rows += 2;
        Register { row: self.rows - 2, is_wide: true }
    }
}

/// Returns what an arithmetic instruction computes. [`vectorised`] only does the same faster.
pub fn define(opcode: &mut Opcode, source_count: usize) -> Option<LaneFunction> {
    let of = *opcode.types.first()?;
    match opcode.name {
        "mov" if source_count == 1 => lane_function(|[a, ..]| a),
        "mov" => {
            let part = Type { kind: Kind::Unsigned, bits: of.bits / source_count as u32 };
            lane_function(move |parts| {
                let from_the_top = parts[..source_count].iter().rev();
                from_the_top.fold(0, |whole, &next| whole << part.bits | part.integer(next) as u64)
            })
        }
        "selp" => lane_function(|[a, b, condition, _]| if condition as u32 != 0 { a } else { b }),
        "cvt" => float::convert(opcode),
        "cvta" => memory::convert_address(opcode),
        _ if of.is_float() => float::decode(opcode),
        _ => integer::decode(opcode),
    }
}

pub fn lane_by_lane(
    function: LaneFunction,
    result: Register,
    sources: Vec<Register>,
) -> Option<Action> {
    action(move |warp, _, mask| {
        let mut values = [[0; LANES]; 4];
        for (values, &source) in values.iter_mut().zip(&sources) {
            *values = warp.registers.wide(source);
        }
        let mut results = [0; LANES];
        for lane in lanes(mask) {
            results[lane] = function(values.each_ref().map(|source| source[lane]));
        }
        warp.registers.set_wide(result, mask, &results);
        Ok(())
    })
}

/// Ranks the instructions so that each comes before those that it leads to, loops apart. The order
/// of the text will not do, since NVRTC may put one path of a branch after the join.
fn reverse_postorder(instructions: &[Instruction]) -> Vec<u32> {
    let mut ranks = vec![0; instructions.len()];
    let mut is_visited = vec![false; instructions.len()];
    let mut next_rank = instructions.len() as u32;
    let mut path = vec![0];
    is_visited[0] = true;
    while let Some(&index) = path.last() {
        let Instruction { step, guard, .. } = &instructions[index];
        let following = guard.is_some().then_some(index + 1);
        let successors = match *step {
            Step::Branch(target) => [Some(target), following],
            Step::Exit => [None, following],
            _ => [None, Some(index + 1)],
        };
        // The later successor is more often a loop's exit. Visiting it first ranks it after the loop.
        match successors.into_iter().flatten().filter(|&next| !is_visited[next]).max() {
            Some(next) => {
                is_visited[next] = true;
                path.push(next);
            }
            None => {
                next_rank -= 1;
                ranks[index] = next_rank;
                path.pop();
            }
        }
    }
    ranks
}
