my_fp8:
  granularity: group(64)
  dtype: e4m3fn
  fp8_max: 448
  scale_rule: absmax
