// The two ends of mlx5's dynamically connected transport.
#pragma once

#include <infiniband/mlx5dv.h>

#include "end.h"

// Both of its halves count.
static const uint64_t DC_KEY = 0xfedcba9876543210;

// A DCT on the end's SRQ, or a DCI, in RESET. It is NULL, with errno set, if that is refused.
struct ibv_qp *try_dc_qp(const struct end *e, enum mlx5dv_dc_type type);
// Takes either end to its next state, with the attributes that this needs and those in `extra`.
int try_dc_step(const struct end *e, struct ibv_qp *qp, enum mlx5dv_dc_type type, int extra);
// A DCT in RTR.
struct ibv_qp *ready_dct(const struct end *e);
// Takes a DCI from RESET to RTS.
struct ibv_qp *ready_dci(const struct end *e, struct ibv_qp *dci);
