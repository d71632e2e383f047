// The arithmetic of the update, for the CPU's vectors and the GPU's threads alike.
//
// A vector's functions must be compiled for its instruction set, so this is text and not a
// template. The including namespace defines SHARDLINE_RULE, the type Floats, and Splat, MulAdd,
// NegMulAdd, Sqrt and IfThenElse with Highway's meanings.

// The rule of RefreshJob. `rounded` is `master` in the weight's precision.
SHARDLINE_RULE Floats CurrentMaster(Floats master, Floats rounded, Floats weight) {
  return IfThenElse(rounded == weight, master, weight);
}

// Without decay it must not use the weight, which may be infinite, as a masked logit's bias is.
SHARDLINE_RULE Floats TrueGradient(const Coefficients& c, Floats weight, Floats gradient) {
  const Floats scaled = gradient * Splat(c.gradient_scale);
  return c.decay == 0 ? scaled : MulAdd(Splat(c.decay), weight, scaled);
}

// The rest take TrueGradient, advance the moments, and return the new weight.

SHARDLINE_RULE Floats AdamRule(const Coefficients& c, Floats weight, Floats gradient, Floats& mean,
                               Floats& square) {
  mean = MulAdd(Splat(c.intake), gradient - mean, mean);
  square = MulAdd(Splat(c.intake2) * gradient, gradient, Splat(c.momentum) * square);
  const Floats direction = mean / MulAdd(Sqrt(square), Splat(c.unbias), Splat(c.epsilon));
  return NegMulAdd(Splat(c.rate), direction, weight * Splat(c.shrink));
}

SHARDLINE_RULE Floats SgdRule(const Coefficients& c, Floats weight, Floats gradient) {
  return c.assigns ? gradient : NegMulAdd(Splat(c.rate), gradient, weight);
}

// Lion, and SGD with momentum.
SHARDLINE_RULE Floats MomentumRule(const Coefficients& c, Floats weight, Floats gradient,
                                   Floats& velocity) {
  const Floats before = velocity;
  velocity = MulAdd(Splat(c.intake), gradient, Splat(c.momentum) * velocity);
  if (!c.is_lion) {
    return SgdRule(c, weight,
                   c.nesterov ? MulAdd(Splat(c.momentum), velocity, gradient) : velocity);
  }
  const Floats direction = MulAdd(Splat(c.intake2), gradient, Splat(c.blend) * before);
  const Floats sign = IfThenElse(direction > Splat(0), Splat(1),
                                 IfThenElse(direction < Splat(0), Splat(-1), Splat(c.zero_sign)));
  return NegMulAdd(Splat(c.rate), sign, weight * Splat(c.shrink));
}
