/* A setting that is a positive number of seconds, or nil for off, which is kept as 0. */

static inline rb_hrtime_t
period_from_setting(VALUE seconds, const char *name)
{
    if (NIL_P(seconds)) return 0;

    double value = NUM2DBL(seconds), nanoseconds = round(value * (double)RB_HRTIME_PER_SEC);
    if (!(value > 0 && isfinite(value))) rb_raise(rb_eArgError, "%s must be a positive number of seconds, or nil", name);
    return nanoseconds < 1 ? 1 : nanoseconds < (double)INT64_MAX ? (rb_hrtime_t)nanoseconds : INT64_MAX;
}

static inline VALUE
period_to_setting(rb_hrtime_t period)
{
    return period ? DBL2NUM((double)period / (double)RB_HRTIME_PER_SEC) : Qnil;
}
