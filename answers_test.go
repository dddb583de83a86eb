package idempotency_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
)

func TestSuccessAnswersItsDuplicates(t *testing.T) {
	bubble(t, func(t *testing.T) {
		s := serve(t, setup{})
		s.send("k").ran()
		s.send("k").refused("DUPLICATE").saying("already")
		s.replay("k").replayed(1)
		s.send("other").ran()
		s.wantRuns(2)
	})
}

func TestDuplicateWaitsAndAnswersByTheNewState(t *testing.T) {
	for _, tc := range []struct {
		name  string
		first error
		want  string
	}{
		{"success", nil, "DUPLICATE"},
		{"kept failure", status.Error(codes.Internal, "broken"), "Internal"},
		{"released failure", status.Error(codes.NotFound, "none"), "ran"},
	} {
		for where, waiterAt := range map[string]int{"one server": 0, "two servers": 1} {
			subtest(t, tc.name+"/"+where, func(t *testing.T) {
				a, b := servePair(t, setup{handler: firstRun(taking(t, 2*time.Second, tc.first))}, setup{})
				first := a.beginSend("k")
				[]*server{a, b}[waiterAt].send("k").is(tc.want).after(2 * time.Second)
				equal(t, "the first call's code", status.Code((<-first).err), status.Code(tc.first))
			})
		}
	}
}

func TestStillRunningIsInProgress(t *testing.T) {
	bubble(t, func(t *testing.T) {
		a, b := servePair(t, setup{handler: hanging(t)}, setup{})
		a.beginSend("k")
		a.send("k").refused("IN_PROGRESS").after(defaultWait).invitesRetry()
		b.replay("k").refused("IN_PROGRESS").after(defaultWait).invitesRetry()
		b.send("other").ran().after(0)
		a.wantRuns(1)
	})
}

func TestWaitingEndsShortlyBeforeTheDeadline(t *testing.T) {
	bubble(t, func(t *testing.T) {
		a, b := servePair(t, setup{handler: hanging(t)}, setup{})
		a.beginSend("k")
		for _, s := range []*server{a, b} {
			for _, timeout := range []time.Duration{20 * time.Millisecond, 2 * time.Second} {
				r := s.call(within(t, keyed(t, "k"), timeout), guardedMethod, book()).refused("IN_PROGRESS")
				if r.took < timeout/2 {
					t.Errorf("it waited only %v of %v", r.took, timeout)
				}
			}
		}
	})
}

func TestWaiterWhoLeftNeverStartsTheWork(t *testing.T) {
	bubble(t, func(t *testing.T) {
		a, b := servePair(t, setup{handler: firstRun(taking(t, time.Second, status.Error(codes.NotFound, "none")))}, setup{})
		a.beginSend("k")
		ctx, leave := context.WithCancel(keyed(t, "k"))
		a.begin(ctx, guardedMethod, book())
		b.begin(ctx, guardedMethod, book())
		leave()
		time.Sleep(time.Minute)
		a.wantRuns(1)
		b.wantRuns(0)
		b.send("k").ran()
	})
}

func TestAbandonedCallIsUnknownUntilItResolves(t *testing.T) {
	bubble(t, func(t *testing.T) {
		a, b := servePair(t, setup{handler: taking(t, time.Hour, nil)}, setup{})
		first := a.abandon("k")
		b.replay("k").refused("OUTCOME_UNKNOWN").after(0)
		a.store.heal()
		(<-first).ran()
		b.replay("k").replayed(1)
		b.wantRuns(0)
	})
}

func TestUnreadableRecordIsUnknown(t *testing.T) {
	for name, damage := range map[string]func([]byte) []byte{
		"foreign value": func([]byte) []byte { return []byte("hello") },
		"newer version": func(b []byte) []byte { b[0] = 0xff; return b },
		"flipped bit":   func(b []byte) []byte { b[len(b)-1] ^= 1; return b },
		"cut short":     func(b []byte) []byte { return b[:len(b)-3] },
	} {
		subtest(t, name, func(t *testing.T) {
			s := serve(t, setup{})
			s.send("k").ran()
			record, held := s.stored()
			if _, swapped, err := s.store.Swap(t.Context(), record, held.Value, damage(bytes.Clone(held.Value)), time.Hour); !swapped {
				t.Fatal("the record was not replaced:", err)
			}
			s.replay("k").refused("OUTCOME_UNKNOWN")
			s.wantRuns(1)
		})
	}
}

func TestChangedRequestIsRefusedInEveryState(t *testing.T) {
	changed := func(s *server) reply {
		return s.call(keyed(s.t, "k", replayEntry, "true"), guardedMethod, lamp())
	}
	for state, reach := range map[string]func(*testing.T) (*server, *server){
		"succeeded": func(t *testing.T) (*server, *server) {
			a, b := servePair(t, setup{}, setup{})
			a.send("k").ran()
			return a, b
		},
		"failed": func(t *testing.T) (*server, *server) {
			a, b := servePair(t, setup{handler: failing(errors.New("stored text"))}, setup{})
			a.send("k").failed(codes.Unknown)
			return a, b
		},
		"running and awaited": func(t *testing.T) (*server, *server) {
			a, b := servePair(t, setup{handler: hanging(t)}, setup{})
			a.beginSend("k")
			a.beginSend("k")
			b.beginSend("k")
			return a, b
		},
		"abandoned, and may run again": func(t *testing.T) (*server, *server) {
			a, b := servePair(t, setup{handler: hanging(t)}, setup{rules: runAgain})
			a.abandon("k")
			return b, b
		},
	} {
		subtest(t, state, func(t *testing.T) {
			a, b := reach(t)
			for _, s := range []*server{a, b} {
				lacks(t, fmt.Sprint(changed(s).refused("KEY_REUSED").err), "stored text")
			}
			b.wantRuns(0)
		})
	}
}

func TestWaiterIsNotAnsweredByAnotherRequestsRecord(t *testing.T) {
	bubble(t, func(t *testing.T) {
		a, b := servePair(t, setup{handler: firstRun(taking(t, time.Second, status.Error(codes.NotFound, "none")))}, setup{})
		first, waiter := a.beginSend("k"), b.begin(keyed(t, "k", replayEntry, "true"), guardedMethod, book())
		// The waiter's polls are held back while the key changes hands.
		changedHands := make(chan struct{})
		b.store.inject(func(_ context.Context, apply func() error) error {
			<-changedHands
			return apply()
		})
		<-first
		a.call(keyed(t, "k"), guardedMethod, lamp()).ran()
		close(changedHands)
		(<-waiter).refused("KEY_REUSED")
	})
}

func TestStoreTroubleRunsNothing(t *testing.T) {
	bubble(t, func(t *testing.T) {
		s := serve(t, setup{})
		s.store.fail()
		refusal := s.send("k").refused("STORE_UNAVAILABLE")
		lacks(t, fmt.Sprint(status.Convert(refusal.err).Proto(), refusal.trailer), "redis.test")
		s.store.inject(silence)
		s.send("other").refused("STORE_UNAVAILABLE").after(time.Second)
		s.wantRuns(0)
		s.store.heal()
		s.send("k").ran()
		s.send("other").ran()
	})
}

func TestStoreTimeoutCanBeChanged(t *testing.T) {
	bubble(t, func(t *testing.T) {
		s := serve(t, setup{options: options(idempotency.WithStoreTimeout(3 * time.Second))})
		s.store.inject(silence)
		s.send("k").refused("STORE_UNAVAILABLE").after(3 * time.Second)
	})
}
