//! Link rates, in each of the units that the interface counts them in.

use std::ffi::c_int;

use adverb_verbs::Error;

use super::port::port_number;
use crate::edge::{Errno, Handle, Out};
use crate::verbs::Context;

/// `IBV_RATE_MAX`, which stands for any rate without a code of its own.
const UNLIMITED: c_int = 0;
/// The answer where a rate has no value in a unit.
const NONE: c_int = -1;

const CODE: usize = 0;
const MBPS: usize = 1;
const MULTIPLE: usize = 2;

/// Each `enum ibv_rate`: its code, its signalling rate in Mbit/s, and its multiple of 2.5 Gbit/s.
const RATES: [[c_int; 3]; 23] = [
    [2, 2_500, 1],
    [3, 10_000, 4],
    [4, 30_000, 12],
    [5, 5_000, 2],
    [6, 20_000, 8],
    [7, 40_000, 16],
    [8, 60_000, 24],
    [9, 80_000, 32],
    [10, 120_000, 48],
    [11, 14_062, NONE],
    [12, 56_250, NONE],
    [13, 112_500, NONE],
    [14, 168_750, NONE],
    [15, 25_781, NONE],
    [16, 103_125, NONE],
    [17, 206_250, NONE],
    [18, 309_375, NONE],
    [19, 28_125, 11],
    [20, 53_125, 20],
    [21, 425_000, 160],
    [22, 637_500, 240],
    [23, 850_000, 320],
    [24, 1_275_000, 480],
];

/// The lanes that each bit of a port's width stands for.
const LANES: [u64; 5] = [1, 4, 8, 12, 2];
/// The speed of a lane, in units of 100 Mbit/s, that each bit of a port's speed stands for.
const LANE_SPEEDS: [u64; 8] = [25, 50, 100, 100, 140, 250, 500, 1000];

entry! {
    fast fn ibv_rate_to_mult(rate: c_int) -> c_int {
        Ok(convert(rate, CODE, MULTIPLE).unwrap_or(NONE))
    }

    fast fn ibv_rate_to_mbps(rate: c_int) -> c_int {
        Ok(convert(rate, CODE, MBPS).unwrap_or(NONE))
    }

    fast fn mult_to_ibv_rate(mult: c_int) -> c_int {
        Ok(convert(mult, MULTIPLE, CODE).unwrap_or(UNLIMITED))
    }

    fast fn mbps_to_ibv_rate(mbps: c_int) -> c_int {
        Ok(convert(mbps, MBPS, CODE).unwrap_or(UNLIMITED))
    }

    fn ibv_query_port_speed(context: Handle<Context>, port: u32, port_speed: Out<u64>) -> Errno {
        let port = context.device.port(port_number(port)?)?;
        let lanes = LANES.get(port.width.trailing_zeros() as usize);
        let speed = LANE_SPEEDS.get(port.speed.trailing_zeros() as usize);
        let (lanes, speed) = lanes.zip(speed).ok_or_else(|| Error::unsupported("port speeds"))?;
        port_speed.write(lanes * speed);
        Ok(())
    }
}

fn convert(value: c_int, from: usize, to: usize) -> Option<c_int> {
    RATES.iter().find(|rate| value != NONE && rate[from] == value).map(|rate| rate[to])
}
