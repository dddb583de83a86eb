package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"strings"
	"time"

	"github.com/idempotency/idempotency/ext/reconcile"
)

type recordView struct {
	Name         string          `json:"name"`
	State        reconcile.State `json:"state"`
	ExpiresIn    float64         `json:"expires_in_seconds,omitempty"`
	AbandonedFor float64         `json:"abandoned_for_seconds,omitempty"`
}

func viewOf(r reconcile.Record) recordView {
	return recordView{r.Name, r.State, max(0, r.ExpiresIn.Seconds()), r.AbandonedFor.Seconds()}
}

func formatSeconds(seconds float64) string {
	return time.Duration(seconds * float64(time.Second)).Round(time.Second).String()
}

// recordReport is the answer of inspect and resolve.
type recordReport struct {
	recordView
	// Was is the state before resolve.
	Was         reconcile.State `json:"was,omitempty"`
	Refusal     string          `json:"refusal,omitempty"`
	Assumptions []string        `json:"assumptions,omitempty"`
}

var meanings = map[reconcile.State]string{
	reconcile.Absent:     "never claimed, or expired; a released key expires within minutes",
	reconcile.Running:    "a server holds the lease; duplicates wait, then get IN_PROGRESS",
	reconcile.Abandoned:  "its server fell silent, so it may have taken effect; look it up, then resolve it",
	reconcile.Succeeded:  "retries get DUPLICATE, or the response if that was stored",
	reconcile.Failed:     "every retry gets the same error, until it is resolved",
	reconcile.Released:   "the next retry runs",
	reconcile.Unspent:    "a token that no call has spent",
	reconcile.Unreadable: "damaged, or from a newer release; retries get OUTCOME_UNKNOWN",
}

func (r recordReport) needsAttention() bool { return r.State == reconcile.Absent || r.Refusal != "" }

func (r recordReport) rows() [][]string {
	rows := [][]string{{"record", r.Name}, {"state", string(r.State) + ": " + meanings[r.State]}}
	add := func(applies bool, label, value string) {
		if applies {
			rows = append(rows, []string{label, value})
		}
	}
	add(r.Was != "", "was", string(r.Was))
	add(r.State == reconcile.Abandoned, "abandoned for", formatSeconds(r.AbandonedFor))
	add(r.ExpiresIn > 0, "expires in", formatSeconds(r.ExpiresIn))
	add(r.Refusal != "", "not resolved", r.Refusal)
	return append(rows, labelled("assumed", r.Assumptions)...)
}

// onRecord declares the flags that find one record. Its action hands the record
// to then, unless it is absent.
func onRecord(flags *flag.FlagSet, env environment, then func(context.Context, *session, reconcile.Record) (report, error)) action {
	store := declareStore(flags, env)
	call := declareTarget(flags, env, store.networkFlags)
	return func(ctx context.Context, args []string) (report, error) {
		target, err := call.find(ctx, args, store.prefix)
		if err != nil {
			return nil, err
		}
		s, err := store.open(ctx)
		if err != nil {
			return nil, err
		}
		defer s.close()
		for _, name := range target.names {
			found, err := reconcile.Inspect(ctx, s.guard, name)
			if err != nil {
				return nil, err
			}
			if found.State != reconcile.Absent {
				return then(ctx, s, found)
			}
		}
		absent := recordView{Name: target.names[0], State: reconcile.Absent}
		return recordReport{recordView: absent, Assumptions: append(target.assumed, s.where)}, nil
	}
}

func inspect(flags *flag.FlagSet, env environment) action {
	return onRecord(flags, env, func(_ context.Context, _ *session, found reconcile.Record) (report, error) {
		return recordReport{recordView: viewOf(found)}, nil
	})
}

func resolve(flags *flag.FlagSet, env environment) action {
	given := flags.String("as", "", "the new `state`: succeeded if the call took effect, or released if it did not and its handler has stopped")
	var as reconcile.State
	act := onRecord(flags, env, func(ctx context.Context, s *session, before reconcile.Record) (report, error) {
		refusal := reconcile.Resolve(ctx, s.guard, before.Name, as)
		if refusal != nil && !errors.Is(refusal, reconcile.ErrNotResolvable) {
			return nil, refusal
		}
		after, err := reconcile.Inspect(ctx, s.guard, before.Name)
		switch {
		case err != nil:
			return nil, fmt.Errorf("reading the record again: %w", err)
		case refusal != nil:
			return recordReport{recordView: viewOf(after), Refusal: refusal.Error()}, nil
		}
		return recordReport{recordView: viewOf(after), Was: before.State}, nil
	})
	return func(ctx context.Context, args []string) (report, error) {
		if as = reconcile.State(strings.ToLower(strings.TrimSpace(*given))); as != reconcile.Succeeded && as != reconcile.Released {
			return nil, usagef("-as must be %s or %s", reconcile.Succeeded, reconcile.Released)
		}
		return act(ctx, args)
	}
}

type listReport struct {
	Abandoned   []recordView `json:"abandoned"`
	Assumptions []string     `json:"assumptions,omitempty"`
}

func (r listReport) needsAttention() bool { return len(r.Abandoned) > 0 }

func (r listReport) rows() [][]string {
	if len(r.Abandoned) == 0 {
		return append([][]string{{"no abandoned calls"}}, labelled("assumed", r.Assumptions)...)
	}
	rows := [][]string{{"RECORD", "ABANDONED FOR", "EXPIRES IN"}}
	for _, record := range r.Abandoned {
		rows = append(rows, []string{record.Name, formatSeconds(record.AbandonedFor), formatSeconds(record.ExpiresIn)})
	}
	return rows
}

func list(flags *flag.FlagSet, env environment) action {
	store := declareStore(flags, env)
	return func(ctx context.Context, _ []string) (report, error) {
		s, err := store.open(ctx)
		if err != nil {
			return nil, err
		}
		defer s.close()
		records, err := reconcile.ListAbandoned(ctx, s.guard)
		if len(records) == 0 {
			return listReport{[]recordView{}, []string{s.where}}, err
		}
		var r listReport
		for _, record := range records {
			r.Abandoned = append(r.Abandoned, viewOf(record))
		}
		return r, nil
	}
}
