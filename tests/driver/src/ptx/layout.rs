//! Gives each register of a kernel its row, and each variable its address.

use std::collections::{HashMap, HashSet};

use super::{
    parse::{Entry, Operand, Space, Variable},
    registers::Register,
};

/// The special registers, which have the first rows in this order.
pub const SPECIAL_REGISTERS: [&str; 14] = [
    "%tid.x",
    "%tid.y",
    "%tid.z",
    "%ntid.x",
    "%ntid.y",
    "%ntid.z",
    "%ctaid.x",
    "%ctaid.y",
    "%ctaid.z",
    "%nctaid.x",
    "%nctaid.y",
    "%nctaid.z",
    "%laneid",
    "%dynamic_smem_size",
];

/// The address of a block's first byte of shared memory. As on an H100, it is not 0, so an offset
/// that is used as an address goes wrong.
pub const SHARED_START: u32 = 1024;

/// Returns the place of each register, and the number of rows in use.
///
/// NVRTC uses a new register for nearly every value, and a row for each would overflow the
/// processor's caches. So registers that live within one basic block share rows.
pub fn assign_rows(entry: &Entry) -> (Vec<Register>, u32) {
    let last_uses = last_uses_of_temporaries(entry);
    let mut places: Vec<Option<Register>> = vec![None; entry.registers.len()];
    let mut rows = SPECIAL_REGISTERS.len() as u32;
    // The free rows for registers of 32 and of 64 bits.
    let mut free: [Vec<Register>; 2] = Default::default();
    let mut ended = Vec::new();
    for (index, statement) in entry.statements.iter().enumerate() {
        for operand in statement.guard.iter().chain(&statement.operands) {
            for_each_register(operand, |number| {
                let is_wide = entry.registers[number].bits == 64;
                places[number].get_or_insert_with(|| {
                    let reused = last_uses[number].and_then(|_| free[usize::from(is_wide)].pop());
                    reused.unwrap_or_else(|| {
                        let row = rows;
                        rows += 1 + u32::from(is_wide);
                        Register { row, is_wide }
                    })
                });
                if last_uses[number] == Some(index) && !ended.contains(&number) {
                    ended.push(number);
                }
            });
        }
        for place in ended.drain(..).filter_map(|number| places[number]) {
            free[usize::from(place.is_wide)].push(place);
        }
    }
    (places.into_iter().map(Option::unwrap_or_default).collect(), rows)
}

/// Finds the registers that one basic block sets and then uses, and that no other block mentions.
fn last_uses_of_temporaries(entry: &Entry) -> Vec<Option<usize>> {
    let labelled: HashSet<usize> = entry.labels.values().copied().collect();
    let mut last_uses = vec![None; entry.registers.len()];
    let mut is_seen = vec![false; entry.registers.len()];
    // A branch out of a run of statements leaves its temporaries behind, so only labels end a run.
    let mut block_start = 0;
    for (index, statement) in entry.statements.iter().enumerate() {
        if labelled.contains(&index) {
            block_start = index;
        }
        let has_result = statement.guard.is_none() && !statement.opcode.starts_with("bar");
        // The result comes last, so that a register which is also a source counts as read first.
        let operands = statement.operands.iter().enumerate().rev();
        let uses = operands.map(|(position, operand)| {
            (operand, has_result && position == 0 && !matches!(operand, Operand::Address(..)))
        });
        for (operand, is_result) in statement.guard.iter().map(|guard| (guard, false)).chain(uses) {
            for_each_register(operand, |number| {
                let is_temporary = match std::mem::replace(&mut is_seen[number], true) {
                    false => is_result,
                    true => last_uses[number].is_some_and(|last| last >= block_start),
                };
                last_uses[number] = is_temporary.then_some(index);
            });
        }
    }
    last_uses
}

fn for_each_register(operand: &Operand, mut visit: impl FnMut(usize)) {
    operand.for_each_leaf(&mut |leaf| {
        if let &(Operand::Register(number) | Operand::Negated(number)) = leaf {
            visit(number);
        }
    });
}

/// The memory that a kernel declares.
#[derive(Default)]
pub struct Storage {
    /// The bytes that each parameter takes in the parameter space.
    pub parameters: Vec<std::ops::Range<usize>>,
    /// Includes the padding before dynamic shared memory.
    pub static_shared_bytes: usize,
    pub local_bytes: usize,
    /// The module's global and constant variables, which a kernel may only read.
    pub tables: Vec<u8>,
}

impl Storage {
    pub fn parameter_bytes(&self) -> usize {
        self.parameters.last().map_or(0, |last| last.end)
    }
}

/// Where the tables seem to be. No allocation of the host can have this address.
pub const TABLES_START: u64 = 0xFD00 << 48;

/// Returns the kernel's storage, and the address of each variable in its own space.
pub fn place_variables<'a>(
    entry: &Entry<'a>,
    of_module: &[Variable<'a>],
) -> (Storage, HashMap<&'a str, u64>) {
    let mut mentioned = HashSet::new();
    for operand in entry.statements.iter().flat_map(|statement| &statement.operands) {
        operand.for_each_leaf(&mut |leaf| {
            if let &Operand::Symbol(name) = leaf {
                mentioned.insert(name);
            }
        });
    }
    let used = of_module.iter().filter(|variable| mentioned.contains(variable.name));
    let mut variables: Vec<_> = entry.variables.iter().chain(used).collect();
    // All arrays without a size begin at one address, after the static ones, so the one with the
    // strictest alignment is placed first among them.
    variables.sort_by_key(|variable| match variable.byte_size {
        Some(_) => 0,
        None => usize::MAX - variable.alignment,
    });

    let mut storage = Storage::default();
    let mut addresses = HashMap::new();
    let mut parameter_bytes = 0;
    for variable in variables {
        let byte_size = variable.byte_size.unwrap_or(0);
        let append = |end: &mut usize| {
            let start = end.next_multiple_of(variable.alignment);
            *end = start + byte_size;
            start
        };
        let address = match variable.space {
            Space::Param => {
                let start = append(&mut parameter_bytes);
                storage.parameters.push(start..parameter_bytes);
                start as u64
            }
            Space::Shared => {
                u64::from(SHARED_START) + append(&mut storage.static_shared_bytes) as u64
            }
            Space::Local => append(&mut storage.local_bytes) as u64,
            Space::Global | Space::Generic => {
                let start = append(&mut storage.tables.len());
                storage.tables.resize(start, 0);
                storage.tables.extend(&variable.initial_bytes);
                storage.tables.resize(start + byte_size, 0);
                TABLES_START + start as u64
            }
        };
        addresses.insert(variable.name, address);
    }
    (storage, addresses)
}
