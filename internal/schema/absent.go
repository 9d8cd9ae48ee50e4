package schema

// SaidAbsent begins the error of an unknown effect that a person has resolved as absent
// before its Settle was over. The record stays unknown, since the call may yet land.
const SaidAbsent = "semel: absent once its Settle is over: "

// IsSaidAbsent is true of a row of journal_effects that has that error.
const IsSaidAbsent = `(state || '' = 'unknown' AND starts_with(error, '` + SaidAbsent + `'))`
