// The time steps of LSTMs and GRUs.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

/// Updates the states of one sample from the two shares of its gates, each of which has `width`.
inline void update_states(const float* of_input, const float* of_hidden, int64_t width,
                          float* hidden, float* cell) {
  for (int64_t i = 0; i < width; i += kLanes) {
    const int64_t lanes = width - i;
    const auto gate = [&](int64_t number) HWY_ATTR {
      return load(of_input + number * width + i, lanes) +
             load(of_hidden + number * width + i, lanes);
    };
    if (cell != nullptr) {
      const Vector kept = hn::MulAdd(sigmoid(gate(1)), load(cell + i, lanes),
                                     times_sigmoid(hyperbolic_tangent(gate(2)), gate(0)));
      store(kept, cell + i, lanes);
      store(times_sigmoid(hyperbolic_tangent(kept), gate(3)), hidden + i, lanes);
    } else {
      const Vector fresh =
          hyperbolic_tangent(load(of_input + 2 * width + i, lanes) +
                             times_sigmoid(load(of_hidden + 2 * width + i, lanes), gate(0)));
      store(fresh + times_sigmoid(load(hidden + i, lanes) - fresh, gate(1)), hidden + i, lanes);
    }
  }
}

inline void run_recur(const Recurrence& recurrence, float* y, int64_t stride) {
  const Matrix& weights = recurrence.weights;
  const int64_t width = weights.columns;
  const int64_t batch = recurrence.batch;
  const Step bias{Step::Kind::kAdd, {recurrence.bias, weights.rows}};
  const Steps steps(&bias, recurrence.bias != nullptr ? 1 : 0);
  float* gates = scratch(Scratch::kOuter, batch * weights.rows);
  for (int64_t turn = 0; turn < recurrence.length; ++turn) {
    if (batch <= kDotInputs) {
      const int64_t cycles = weights.rows * width * (batch + 4) / (2 * kLanes);
      run_ranges(weights.rows, kLine, cycles, [&](int64_t begin, int64_t end) {
        dot_outputs(weights, begin, end, recurrence.hidden, batch, gates, turn % 2 == 1);
        run_steps_on_block(steps, 0, batch, begin, end, weights.rows, gates);
      });
    } else {
      run_linear(weights, recurrence.hidden, batch, steps, gates);
    }
    const int64_t time = recurrence.reversed ? recurrence.length - 1 - turn : turn;
    run_ranges(batch, 1, 5 * batch * width, [&](int64_t begin, int64_t end) HWY_ATTR {
      for (int64_t sample = begin; sample < end; ++sample) {
        const int64_t position = time * recurrence.time_stride + sample * recurrence.sample_stride;
        float* hidden = recurrence.hidden + sample * width;
        update_states(recurrence.gates + position * weights.rows, gates + sample * weights.rows,
                      width, hidden,
                      recurrence.cell != nullptr ? recurrence.cell + sample * width : nullptr);
        copy_floats(hidden, width, y + position * stride);
      }
    });
  }
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
