package engine

import (
	"time"

	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/store"
)

// Request asks for a claim.
type Request struct {
	Name        string
	Fingerprint record.Fingerprint
	Retention   time.Duration
	// TakeOver lets the request replace an abandoned claim.
	TakeOver bool
	// NeedsToken lets the request start only from an issued token.
	NeedsToken bool
	// Transactional says that a call with no outcome recorded has had no effect.
	Transactional bool

	lock bool
}

// Verdict is the answer to a Request.
type Verdict int

// The verdicts.
const (
	// Won means that the name is free to claim, or has now been claimed.
	Won Verdict = iota
	Finished
	Running
	Abandoned
	Unreadable
	Reused
	NoToken
	StoreDown
	CallerLeft
)

// Result is a verdict and what goes with it.
type Result struct {
	Verdict Verdict
	Claim   *Claim        // when Won
	Record  record.Record // when Finished
	Err     error         // when StoreDown or CallerLeft
}

// sight is one look at a name. The zero value says that it holds nothing.
type sight struct {
	store.Entry
	record record.Record // zero if absent or unreadable
	err    error
}

func see(entry store.Entry, err error) *sight {
	s := &sight{Entry: entry, err: err}
	if entry.Value != nil {
		s.record, _ = record.Decode(entry.Value)
	}
	return s
}

func (s *sight) running() bool { return s.record.Live(s.TTL) }

// judge is the table of answers.
func (r *Request) judge(s *sight) Verdict {
	switch state := s.record.State; {
	case s.err != nil:
		return StoreDown
	case state == record.Issued:
		return Won
	case s.Value == nil, state == record.Vacant:
		if r.NeedsToken {
			return NoToken
		}
		return Won
	case state == 0:
		return Unreadable
	case s.record.Fingerprint != r.Fingerprint:
		return Reused
	case s.record.Finished():
		return Finished
	case s.running():
		return Running
	case r.TakeOver:
		return Won
	}
	return Abandoned
}

func (s *sight) result(v Verdict) Result {
	return Result{Verdict: v, Record: s.record, Err: s.err}
}
