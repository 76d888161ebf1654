//! Makes a compiled template pay for its operands before it uses them. MiniJinja charges for a list by its length, but
//! one that holds another list twice, or itself, can take any time to compare and any room to write out.

use super::fuel;
use minijinja::machinery::Instruction::{self, *};
use minijinja::machinery::Instructions;
use minijinja::{Environment, Error, State, Value};

/// Adds the filters that [`metered`] instructions call.
pub fn add_filters(environment: &mut Environment) {
    environment
        .add_filter("pay_length", |state: &State, value: Value| fuel::pay_for_length(state, &value).map(|()| value));
    environment.add_filter("pay", |state: &State, value: Value| fuel::pay_for_reading(state, &value).map(|()| value));
    // Unpacking leaves a list's first item on top of the stack.
    environment.add_filter("pay_all", |state: &State, list: Value| -> Result<Value, Error> {
        fuel::pay_for_reading(state, &list)?;
        list.reverse()
    });
}

/// What must run before an instruction. It leaves the stack as it was.
fn payment(instruction: &Instruction) -> Vec<Instruction<'static>> {
    let filter = |name| ApplyFilter(name, Some(1), u8::MAX);
    let all = |count| vec![BuildList(Some(count)), filter("pay_all"), UnpackList(count)];
    match *instruction {
        // These do not look into the items.
        ApplyFilter("length" | "count" | "first" | "last" | "items" | "default", ..)
        | PerformTest("defined" | "undefined" | "none" | "string" | "mapping" | "iterable" | "sequence", ..) => {
            Vec::new()
        }
        // A comparison ends with the smaller of its operands.
        Eq | Ne | Lt | Lte | Gt | Gte | GetItem | Emit | Include(_) | ApplyFilter(_, Some(1), _) => vec![filter("pay")],
        StringConcat | In | CompareAndPreserve(_) => vec![filter("pay"), Swap, filter("pay"), Swap],
        Add => vec![filter("pay_length"), Swap, filter("pay_length"), Swap],
        UnpackList(_) => vec![filter("pay_length")],
        ApplyFilter(_, Some(count), _)
        | PerformTest(_, Some(count), _)
        | CallFunction(_, Some(count))
        | CallMethod(_, Some(count))
        | CallObject(Some(count)) => all(count.into()),
        // The arguments of a call that spreads lists.
        UnpackLists(count) => all(count),
        BuildMap(pairs) => all(2 * pairs),
        _ => Vec::new(),
    }
}

/// The same program, with its payments.
pub fn metered<'a>(plain: &Instructions<'a>) -> Instructions<'a> {
    let (mut metered, mut starts) = (Instructions::new(plain.name(), plain.source()), vec![0]);
    for (at, instruction) in (0..).map_while(|at| Some((at, plain.get(at)?))) {
        let line = plain.get_line(at).unwrap_or(0) as u16;
        payment(instruction).into_iter().for_each(|step| _ = metered.add_with_line(step, line));
        starts.push(metered.add_with_line(instruction.clone(), line) + 1);
    }
    for &end in &starts[1..] {
        if let Some(
            Jump(to)
            | JumpIfFalse(to)
            | JumpIfFalseOrPop(to)
            | JumpIfTrueOrPop(to)
            | Iterate(to)
            | BuildMacro(_, to, _),
        ) = metered.get_mut(end - 1)
        {
            *to = starts.get(*to as usize).copied().unwrap_or(u32::MAX);
        }
    }
    metered
}
