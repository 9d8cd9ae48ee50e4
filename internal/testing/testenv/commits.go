package testenv

import "slices"

// WatchCommits notes the synchronous_commit with which each write to Semel's tables commits.
// The function that it returns requires that all writes to the given tables waited for the
// disk, and that there were some.
func (e *Env) WatchCommits() (wantDurable func(tables ...string)) {
	e.Exec(`CREATE TABLE public.commits (written text, setting text);
		CREATE FUNCTION public.note_commit() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
		AS $$ BEGIN INSERT INTO public.commits VALUES (TG_TABLE_NAME, current_setting('synchronous_commit')); RETURN NULL; END $$;
		DO $$ DECLARE t regclass; BEGIN
			FOR t IN SELECT oid FROM pg_class WHERE relnamespace = 'semel'::regnamespace AND relkind = 'r'
			LOOP EXECUTE format('CREATE CONSTRAINT TRIGGER note_commit AFTER INSERT OR UPDATE OR DELETE ON %s
				INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION public.note_commit()', t); END LOOP; END $$`)
	return func(tables ...string) {
		e.t.Helper()
		for _, table := range tables {
			if got := Value[[]string](e, `SELECT ARRAY(SELECT DISTINCT setting FROM public.commits WHERE written = $1)`, table); !slices.Equal(got, []string{"on"}) {
				e.t.Errorf("writes to %s committed with synchronous_commit %q", table, got)
			}
		}
	}
}
