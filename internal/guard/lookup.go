package guard

import (
	"context"
	"log/slog"

	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/wire"
)

// Lookup reads the record of the caller's own key, and writes nothing. For a
// finished call, the result is what a duplicate that asks for replay would get.
// An unfinished call that no retry can resume reads as abandoned. The error is a refusal.
func (g *Guard) Lookup(ctx context.Context, p *policy.Policy, key []string) (_ record.Status, _ Result, err error) {
	c := &Call{guard: g, caller: ctx, Policy: p, wantsReplay: true}
	if c.Target, err = g.Identify(ctx, Request{Policy: p, Key: key}); err != nil {
		return "", Result{}, err
	}
	if c.Target.Scope == wire.GlobalScope {
		// A duplicate has to know the request too. A lookup would need only a guessed key.
		return "", Result{}, wire.Refusal(wire.CallerUnknown, "outcomes cannot be looked up where all callers share one scope")
	}
	ctx, cancel := context.WithTimeout(ctx, g.StoreTimeout)
	defer cancel()
	entry, err := g.Store.Get(ctx, c.Target.Name)
	if err != nil {
		if c.caller.Err() == nil {
			c.log(slog.LevelError, "the store failed, so an outcome cannot be looked up", err)
		}
		return "", Result{}, ErrStoreDown
	}
	seen := record.Read(entry)
	if seen.Finished() {
		return seen.Status, c.replay(&seen.Record), nil
	}
	details, _ := seen.ReadDetails() // Read has checked those of an unfinished call
	if last := details.GetJournal().LastStep(); seen.Status == record.StatusUnfinished && (last.OnceInDoubt() || last.GetState() == record.Step_STATE_UNSTORABLE) {
		return record.StatusAbandoned, Result{}, nil
	}
	return seen.Status, Result{}, nil
}
