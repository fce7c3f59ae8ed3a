"""Values that fp16 and integer codes do not hold: large angles, NaN, and state that adds up."""
