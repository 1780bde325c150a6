//! Damage to a program's commands to mlx5's firmware, and to the rings that those name.

use std::os::fd::AsFd;

use adverb_families::driver::DriverContext;
use adverb_families::mlx5::{Delivery, Devx, DevxObject, Mlx5, UarKind};
use adverb_families::model::Modelled;
use adverb_uverbs::dma::DmaBuffer;
use adverb_verbs::provider::Context;
use adverb_verbs::{Access, Result};

use crate::{Dice, for_each_model, seeds};

const UMEM_SIZE: usize = 1 << 16;
/// Where the doorbell records lie in the umem, after the rings.
const RECORDS: u64 = 0x4000;

/// A field's first bit, how many it has, and its value.
type Field = (usize, usize, u64);

/// Gives commands, and damages one in `rarity` of them on its way.
struct Program {
    devx: Devx,
    dice: Dice,
    rarity: usize,
    refusals: usize,
}

impl Program {
    /// Returns what `call` does, and the number in the output.
    fn give<T>(
        &mut self,
        opcode: u64,
        fields: &[Field],
        call: impl FnOnce(&Devx, &[u8], &mut [u8]) -> Result<T>,
    ) -> Option<(T, u64)> {
        let (mut input, mut output) = (vec![0; 272], vec![0; 272]);
        for &(at, bits, value) in [(0, 16, opcode)].iter().chain(fields) {
            let ones = (0..bits).filter(|bit| value >> bit & 1 != 0).map(|bit| at + bits - 1 - bit);
            ones.for_each(|bit| input[bit / 8] |= 0x80 >> (bit % 8));
        }
        if self.dice.below(self.rarity) == 0 {
            self.spoil(&mut input, &mut output, fields);
        }
        let result = call(&self.devx, &input, &mut output);
        if let Err(error) = &result {
            assert_eq!(error.errno() == libc::EREMOTEIO, output.first().is_some_and(|&it| it != 0));
            self.refusals += 1;
        }
        let made = result.ok()?;
        Some((made, u32::from_be_bytes(output[8..12].try_into().unwrap()).into()))
    }

    /// Changes the size of a mailbox, or some bytes: of any place, or of the fields in use.
    fn spoil(&mut self, input: &mut Vec<u8>, output: &mut Vec<u8>, fields: &[Field]) {
        match self.dice.below(8) {
            0 => input.truncate(self.dice.below(input.len())),
            1 => output.truncate(self.dice.below(output.len())),
            choice => {
                for _ in 0..=self.dice.below(3) {
                    let (at, bits, _) = fields[self.dice.below(fields.len())];
                    let at = match choice {
                        2..5 => self.dice.below(input.len()),
                        _ => (at + self.dice.below(bits)) / 8,
                    };
                    input[at] = self.dice.spoil(input[at]);
                }
            }
        }
    }

    fn create(&mut self, opcode: u64, fields: &[Field]) -> Option<(DevxObject, u64)> {
        self.give(opcode, fields, Devx::create)
    }

    /// Makes a CQ, an RMP and a DCT, and then a QP with each kind of receive queue.
    fn make_queues(&mut self, pd: u64, umem: u64) -> Vec<(DevxObject, u64)> {
        let uar = self.devx.uar(UarKind::Shared).unwrap().page.into();
        let eq = self.devx.eq_number(0).unwrap().into();
        let cq = [(0xe3, 5, 4), (0xe8, 24, uar), (0x138, 8, eq), (0x2c0, 32, umem)];
        let record = [(0xa0, 32, umem), (0x240, 64, RECORDS)];
        let mut made = Vec::from_iter(self.create(0x400, &[&cq[..], &record].concat()));
        let rmp = [(0x108, 4, 1), (0x280, 4, 1), (0x2c8, 24, pd), (0x38c, 4, 5), (0x39b, 5, 4)];
        let places =
            [(0x3e0, 32, umem), (0x400, 64, 0x1000), (0x3c0, 32, umem), (0x300, 64, RECORDS + 8)];
        made.extend(self.create(0x90c, &[&rmp[..], &places].concat()));
        let [(_, cq), (_, rmp)] = made[..] else { return made };
        for shares in [0, 1] {
            let qp = [(0xe8, 24, pd), (0x109, 4, 4), (0x111, 4, 4), (0x128, 24, uar)];
            let queues = [(0x4a8, 24, cq), (0x5a8, 24, cq), (0x625, 3, shares), (0x628, 24, rmp)];
            let ring = [(0x840, 32, umem), (0x800, 64, 0x2000 + 0x1000 * shares)];
            let record = [(0x7e0, 32, umem), (0x5c0, 64, RECORDS + 16 + 8 * shares)];
            made.extend(self.create(0x500, &[&qp[..], &queues, &ring, &record].concat()));
        }
        let dct = [(0xc8, 24, cq), (0x128, 24, rmp), (0x148, 24, pd), (0x1c5, 3, 3), (0x1c8, 8, 1)];
        made.splice(2..2, self.create(0x710, &dct));
        made
    }

    /// Gives a QP each of these commands, which connect it to itself.
    fn change(&mut self, (qp, number): (DevxObject, u64), gid: u128, opcodes: &[u64]) {
        let own = [(0x48, 24, number), (0x80, 32, 0), (0x100, 3, 3), (0x168, 24, number)];
        let path = [(0x2a8, 8, 1), (0x200, 64, (gid >> 64) as u64), (0x240, 64, gid as u64)];
        let fields = [&own[..], &path].concat();
        for &opcode in opcodes {
            self.give(opcode, &fields, |devx, input, output| devx.modify(qp, input, output));
            self.give(0x50b, &own[..1], |devx, input, output| devx.query(qp, input, output));
        }
    }
}

/// Returns how many commands were refused.
fn play(model: &dyn Modelled, seed: u64, rarity: usize) -> usize {
    let memory = DmaBuffer::private(UMEM_SIZE).unwrap();
    let context = DriverContext::<Mlx5>::open(model.open_channel().unwrap()).unwrap();
    let (devx, access) = (context.devx(), Access::LOCAL_WRITE.bits());
    // SAFETY: the memory outlives the context.
    let umem = unsafe { devx.register(memory.address(), UMEM_SIZE as u64, access, None) }.unwrap();
    let pd = context.pd_number(context.alloc_pd().unwrap()).unwrap();
    let gid = u128::from_be_bytes(model.gid(1, 0).unwrap().unwrap().gid.0);
    let events = devx.event_channel(0).unwrap();

    let mut program = Program { devx: devx.clone(), dice: Dice::new(seed), rarity, refusals: 0 };
    for (opcode, op_mod) in [(0x100, 1), (0x100, 7), (0x80d, 0), (0x842, 0)] {
        program.give(opcode, &[(0x30, 16, op_mod)], Devx::command);
    }
    let made = program.make_queues(pd.into(), umem.id.into());
    for &(object, _) in &made {
        devx.subscribe(events.as_fd(), Some(object), &[0, 4, 0x13], Delivery::Cookie(1)).unwrap();
    }
    made.iter()
        .skip(3)
        .for_each(|&qp| program.change(qp, gid, &[0x502, 0x50e, 0x503, 0x504, 0x505]));
    let records = memory.area(RECORDS as usize, 32).unwrap();
    (0..4).for_each(|at| {
        records.write(8 * at, &[(); 2].map(|()| (program.dice.below(20) as u32).to_be()));
    });
    made.iter().skip(3).for_each(|&qp| program.change(qp, gid, &[0x507, 0x50a]));
    made.iter().rev().for_each(|&(object, _)| devx.destroy(object).unwrap());
    devx.deregister(umem).unwrap();
    program.refusals
}

#[test]
fn damaged_devx_commands_are_carried_out_or_refused() {
    for_each_model(|model| {
        if model.nameplate().prefix == "mlx5_" {
            assert_eq!(play(model, 0, usize::MAX), 0);
            assert_ne!(seeds().map(|seed| play(model, seed, 5)).sum::<usize>(), 0);
        }
    });
}
