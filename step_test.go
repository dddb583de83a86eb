package idempotency_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/ext/tokens"
	"github.com/idempotency/idempotency/internal/test/testpb"
)

const resumable = "resumable: true "

// tries notes each time that a step's function runs.
type tries struct {
	mu    sync.Mutex
	names []string
	keys  map[string]bool
}

// step runs a step that returns its name, and the first of errs that is not used up.
func (r *tries) step(ctx context.Context, name string, errs ...error) (string, error) {
	return idempotency.Step(ctx, name, func(_ context.Context, key string) (string, error) { return name, r.note(name, key, errs) })
}

func (r *tries) once(ctx context.Context, name string, errs ...error) (string, error) {
	return idempotency.Once(ctx, name, func(context.Context) (string, error) { return name, r.note(name, "", errs) })
}

func (r *tries) note(name, key string, errs []error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.keys == nil {
		r.keys = map[string]bool{}
	}
	earlier := strings.Count(" "+strings.Join(r.names, "  ")+" ", " "+name+" ")
	if r.names, r.keys[key] = append(r.names, name), true; earlier < len(errs) {
		return errs[earlier]
	}
	return nil
}

func (r *tries) want(t *testing.T, names string) {
	t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	equal(t, "the steps that ran", strings.Join(r.names, " "), names)
}

// resuming sets up a resumable method that runs handle.
func resuming(handle func(ctx context.Context) error) setup {
	return setup{rules: resumable, outer: interceptors(recovery.UnaryServerInterceptor()), handler: func(ctx context.Context, _ any, _ *testpb.Response) error { return handle(ctx) }}
}

func second[T any](_ T, err error) error { return err }

func (r reply) unfinished(code codes.Code) reply {
	r.t.Helper()
	equal(r.t, "IsUnfinished", idempotency.IsUnfinished(r.err), true)
	equal(r.t, "pushback", entry(r.trailer, pushbackEntry), "")
	return r.failed(code)
}

func TestRetryResumesAtTheStepThatFailed(t *testing.T) {
	bubble(t, func(t *testing.T) {
		var r tries
		c := resuming(func(ctx context.Context) error {
			hold, err := r.step(ctx, "reserve")
			equal(t, "the hold", fmt.Sprint(hold, err), "reserve<nil>")
			return second(r.step(ctx, "charge", errTimeout, io.EOF))
		})
		a, b := servePair(t, c, c)
		a.send("k").unfinished(codes.DeadlineExceeded)
		a.call(keyed(t, "k"), guardedMethod, lamp()).refused("KEY_REUSED")
		b.send("k").unfinished(codes.Unknown)
		a.store.writes.Store(0)
		a.send("k").ran()
		equal(t, "swaps: a guess, the claim, the step and the outcome", a.store.writes.Load(), 4)
		b.send("k").refused("DUPLICATE")
		r.want(t, "reserve charge charge charge")
		equal(t, "keys", len(r.keys), 2)
		_, held := a.stored()
		equal(t, "the format of a success", held.Value[0], 1)
	})
}

func TestWhichErrorsLeaveAStepInDoubt(t *testing.T) {
	refusal := serve(t, setup{}).send("").err
	kept := serve(t, setup{handler: failing(idempotency.Keep(errDeclined))}).send("k").err
	for name, tc := range map[string]struct {
		errs    []error
		inDoubt bool
	}{
		"declined":                   {[]error{errDeclined}, false},
		"refused for now":            {[]error{errLater}, false},
		"Release":                    {[]error{idempotency.Release(io.EOF)}, false},
		"no connection":              {[]error{fmt.Errorf("post: %w", &net.OpError{Op: "dial", Err: io.EOF})}, false},
		"a broken connection":        {[]error{&net.OpError{Op: "read", Err: io.EOF}}, true},
		"a timeout":                  {[]error{errTimeout}, true},
		"half declined":              {[]error{errors.Join(errDeclined, io.EOF)}, true},
		"a guard's refusal":          {[]error{refusal}, true},
		"a released guard's refusal": {[]error{idempotency.Release(refusal)}, true},
		"a kept error":               {[]error{kept}, true},
		"a reply too large":          {[]error{status.Error(codes.ResourceExhausted, "grpc: received message larger than max (5 vs. 4)")}, true},
		"doubt, then refused":        {[]error{errTimeout, errLater}, true},
		"doubt, then Release":        {[]error{errTimeout, idempotency.Release(io.EOF)}, true},
		"doubt, then declined":       {[]error{errTimeout, errDeclined}, false},
	} {
		subtest(t, name, func(t *testing.T) {
			var r tries
			s := serve(t, resuming(func(ctx context.Context) error {
				_, err := r.step(ctx, "charge", tc.errs...)
				if _, undoErr := r.step(ctx, "undo"); undoErr != nil {
					equal(t, "the blocked step's error", undoErr, err)
				}
				return idempotency.Undone(err)
			}))
			var last reply
			for range tc.errs {
				last = s.send("k")
			}
			equal(t, "IsUnfinished", idempotency.IsUnfinished(last.err), tc.inDoubt)
			equal(t, "the reason", idempotency.ReasonOf(last.err), "")
			equal(t, "the undoing was held back", r.names[len(r.names)-1] != "undo", tc.inDoubt)
		})
	}
}

func TestUndoneFreesTheKeyAndGivesNewStepKeys(t *testing.T) {
	for _, rules := range []string{"", "token: true"} {
		subtest(t, rules, func(t *testing.T) {
			var r tries
			c := resuming(func(ctx context.Context) error {
				if _, err := r.step(ctx, "charge", errDeclined); err == nil {
					return nil
				} else if _, undoErr := r.step(ctx, "undo", errTimeout); undoErr != nil {
					return undoErr
				} else {
					return idempotency.Undone(err)
				}
			})
			c.rules += rules
			s, key := serve(t, c), "k"
			if rules != "" {
				key, _, _ = tokens.Issue(metadata.NewIncomingContext(t.Context(), metadata.Pairs(userEntry, "user-1")), s.guard, guardedMethod)
			}
			s.send(key).unfinished(codes.DeadlineExceeded)
			equal(t, "IsUnfinished", idempotency.IsUnfinished(s.send(key).failed(codes.FailedPrecondition).saying("declined").err), false)
			s.call(keyed(t, key), guardedMethod, lamp()).ran()
			r.want(t, "charge undo undo charge")
			equal(t, "keys", len(r.keys), 3)
		})
	}
}

func TestUndoneAheadOfTheRecordedStepsDoesNotCount(t *testing.T) {
	bubble(t, func(t *testing.T) {
		var r tries
		runs := 0
		s := serve(t, resuming(func(ctx context.Context) error {
			if runs++; runs == 2 {
				return idempotency.Undone(errDeclined) // a check at the top that now fails
			}
			_, _ = r.step(ctx, "reserve")
			return second(r.step(ctx, "charge", errLater))
		}))
		s.send("k").unfinished(codes.ResourceExhausted)
		s.send("k").unfinished(codes.FailedPrecondition)
		s.send("k").ran()
		r.want(t, "reserve charge charge")
	})
}

func TestFailedStepCanBeTriedAgainInOneRun(t *testing.T) {
	bubble(t, func(t *testing.T) {
		var r tries
		s := serve(t, resuming(func(ctx context.Context) error {
			for second(r.step(ctx, "reserve", errDeclined, errLater, errTimeout)) != nil {
				time.Sleep(time.Millisecond)
			}
			return second(r.step(ctx, "charge", errTimeout))
		}))
		s.send("k").unfinished(codes.DeadlineExceeded)
		s.send("k").ran()
		r.want(t, "reserve reserve reserve reserve charge charge")
		equal(t, "keys", len(r.keys), 2)
	})
}

func TestOnceInDoubtIsNotRunAgain(t *testing.T) {
	bubble(t, func(t *testing.T) {
		var r tries
		s := serve(t, resuming(func(ctx context.Context) error {
			_, _ = r.once(ctx, "sms", errLater, errTimeout)
			_, _ = r.once(ctx, "sms", errLater, errTimeout)
			return second(r.once(ctx, "sms"))
		}))
		s.send("k").failed(codes.DeadlineExceeded)
		s.send("k").refused("OUTCOME_UNKNOWN").saying(`"sms"`)
		r.want(t, "sms sms")
	})
}

func TestOwnerOfAOnceCanFinishLate(t *testing.T) {
	bubble(t, func(t *testing.T) {
		var r tries
		c := resuming(func(ctx context.Context) error {
			_, err := idempotency.Once(context.WithoutCancel(ctx), "sms", func(ctx context.Context) (int, error) {
				time.Sleep(time.Minute)
				equal(t, "the step's context", context.Cause(ctx), idempotency.ErrLeaseLost)
				return 1, r.note("sms", "", nil)
			})
			return errors.Join(err, second(r.step(ctx, "ship")))
		})
		a, b := servePair(t, c, c)
		first := a.abandon("k")
		b.send("k").refused("OUTCOME_UNKNOWN")
		a.store.heal()
		(<-first).unfinished(codes.Unavailable)
		b.send("k").ran()
		r.want(t, "sms ship")
	})
}

func TestStepNeedsItsRecordInTheStore(t *testing.T) {
	for name, breakStore := range map[string]func(*server, string){
		"down": func(s *server, _ string) { s.store.once(loseReply) },
		"forgotten": func(s *server, name string) {
			held, _ := s.store.Get(s.t.Context(), name)
			_, _, _ = s.store.Swap(s.t.Context(), name, held.Value, held.Value, time.Millisecond)
			time.Sleep(time.Second)
		},
	} {
		subtest(t, name, func(t *testing.T) {
			var r tries
			var s *server
			s = serve(t, resuming(func(ctx context.Context) error {
				_, _ = r.step(ctx, "reserve")
				if call, _ := idempotency.FromContext(ctx); s.runs.Load() == 1 {
					breakStore(s, call.Record)
				}
				_, _ = r.once(ctx, "sms")
				_, _ = r.step(ctx, "ship")
				return nil
			}))
			s.send("k").unfinished(codes.Unavailable)
			r.want(t, "reserve")
			s.send("k").ran()
			equal(t, "the last steps", strings.HasSuffix(strings.Join(r.names, " "), "reserve sms ship"), true)
		})
	}
}

func TestPanicAndKeepInAResumableCall(t *testing.T) {
	bubble(t, func(t *testing.T) {
		var r tries
		s := serve(t, resuming(func(ctx context.Context) error {
			return second(idempotency.Step(ctx, "charge", func(_ context.Context, key string) (int, error) {
				if r.note("charge", key, []error{io.EOF}) != nil {
					panic("boom")
				}
				return 0, idempotency.Keep(errDeclined)
			}))
		}))
		s.send("k").failed(codes.Unknown)
		for range 2 {
			equal(t, "IsKept", idempotency.IsKept(s.send("k").failed(codes.FailedPrecondition).err), true)
		}
		r.want(t, "charge charge")
		equal(t, "keys", len(r.keys), 1)
	})
}

func TestBeforeTheFirstStepAnyEndFreesTheKey(t *testing.T) {
	bubble(t, func(t *testing.T) {
		waiting, ended := untilCancelled(t)
		a, b := servePair(t, setup{rules: resumable, handler: waiting}, setup{rules: resumable, handler: hanging(t)})
		// The caller's own timeout and the cancelled handler's answer come at the same instant.
		if r := a.call(within(t, keyed(t, "k"), time.Second), guardedMethod, book()); status.Code(r.err) != codes.Canceled {
			r.failed(codes.DeadlineExceeded)
		}
		equal(t, "the handler's time", (<-ended).after, time.Second)
		synctest.Wait() // for the release, which follows the handler's end
		a.call(keyed(t, "k"), guardedMethod, lamp()).ran()
		b.abandon("crashed")
		a.call(keyed(t, "crashed"), guardedMethod, lamp()).ran()
	})
}

func TestAfterTheFirstStepTheHandlerOutlivesItsCaller(t *testing.T) {
	bubble(t, func(t *testing.T) {
		s := serve(t, resuming(func(ctx context.Context) error {
			return second(idempotency.Step(ctx, "slow", func(ctx context.Context, _ string) (int, error) {
				time.Sleep(5 * time.Second)
				return 1, ctx.Err()
			}))
		}))
		s.call(within(t, keyed(t, "k"), time.Second), guardedMethod, book()).failed(codes.DeadlineExceeded)
		s.replay("k").replayed(1)
	})
}

func TestOnlyAResumableClaimResumesAndOnlyForItsCaller(t *testing.T) {
	bubble(t, func(t *testing.T) {
		var r tries
		c := resuming(func(ctx context.Context) error { return second(r.step(ctx, "charge", errTimeout)) })
		c.rules += "scope: SCOPE_SHARED " + runAgain
		before, s := servePair(t, setup{rules: "scope: SCOPE_SHARED", handler: hanging(t)}, c)
		before.abandon("old")
		s.send("old").refused("OUTCOME_UNKNOWN")

		s.send("k").unfinished(codes.DeadlineExceeded)
		s.call(as(t, "user-2", keyEntry, "k"), guardedMethod, book()).refused("KEY_REUSED").saying("another caller")
		serve(t, setup{store: s.store.Store, rules: "scope: SCOPE_SHARED " + runAgain}).send("k").refused("OUTCOME_UNKNOWN")
		s.send("k").ran()
	})
}

func TestRefusedLockLeavesTheJournal(t *testing.T) {
	bubble(t, func(t *testing.T) {
		var r tries
		c := resuming(func(ctx context.Context) error {
			_, _ = r.step(ctx, "reserve")
			return second(r.step(ctx, "charge", errTimeout))
		})
		c.options = options(withRules(lockedMethod, resumable))
		s, holder := servePair(t, c, setup{handler: taking(t, 8*time.Second, nil)})
		send := func() reply { return s.call(keyed(t, "k"), lockedMethod, transfer("a", "")) }
		send().unfinished(codes.DeadlineExceeded)
		holder.begin(keyless(t), lockedMethod, transfer("a", ""))
		send().refused("RESOURCE_BUSY")
		send().ran()
		r.want(t, "reserve charge charge")
	})
}

func TestRunThatDiffersFromTheJournalStops(t *testing.T) {
	for name, changed := range map[string]func(context.Context, *tries){
		"another name": func(ctx context.Context, r *tries) { _, _ = r.step(ctx, "ship") },
		"too few":      func(ctx context.Context, r *tries) { _, _ = r.step(ctx, "reserve") },
		"another type": func(ctx context.Context, _ *tries) {
			_, _ = idempotency.Step(ctx, "reserve", func(context.Context, string) (int, error) { return 0, nil })
		},
	} {
		subtest(t, name, func(t *testing.T) {
			var r tries
			a, b := servePair(t, resuming(func(ctx context.Context) error {
				_, _ = r.step(ctx, "reserve")
				return second(r.step(ctx, "charge", errTimeout))
			}), resuming(func(ctx context.Context) error { changed(ctx, &r); return nil }))
			a.send("k").unfinished(codes.DeadlineExceeded)
			b.send("k").refused("OUTCOME_UNKNOWN").saying("step")
			contains(t, b.journal.errorLog(), "does not resume")
			prints(t, []string{a.journal.last().Outcome, b.journal.last().Outcome}, "[unfinished outcome_unknown]")
			a.send("k").ran()
			r.want(t, "reserve charge charge")
		})
	}
}

func TestFirstRunGetsWhatAResumedOneWill(t *testing.T) {
	t.Parallel()
	type hold struct{ ID, private string }
	ctx := t.Context() // with no record, as in a user's unit test
	value, err := idempotency.Step(ctx, "a", func(_ context.Context, key string) (hold, error) { return hold{key, "lost"}, nil })
	equal(t, "the value", err == nil && uuidForm.MatchString(value.ID) && value.private == "", true)
	_, err = idempotency.Once(ctx, "a", func(context.Context) (*testpb.Response, error) { return nil, idempotency.Release(io.EOF) })
	equal(t, "the error", status.Code(err) == codes.Unknown && !errors.Is(err, io.EOF), true)
	done, err := idempotency.Step(ctx, "a", func(context.Context, string) (*testpb.Response, error) { return nil, idempotency.ErrAlreadyDone })
	equal(t, "a step that was already done", done == nil && err == nil, true)
}

func TestMisuseFailsTheCallAndRepeatsNothing(t *testing.T) {
	returning := func(value any) func(context.Context, *tries) {
		return func(ctx context.Context, r *tries) {
			_, _ = idempotency.Step(ctx, "a", func(context.Context, string) (any, error) { return value, r.note("a", "", nil) })
		}
	}
	for name, tc := range map[string]struct {
		misuse func(context.Context, *tries)
		saying string
		ran    int
	}{
		"an empty name": {func(ctx context.Context, r *tries) { _, _ = r.step(ctx, " ") }, "name", 0},
		"a long name":   {func(ctx context.Context, r *tries) { _, _ = r.step(ctx, strings.Repeat("n", 129)) }, "128", 0},
		"a channel": {func(ctx context.Context, r *tries) {
			_, _ = idempotency.Step(ctx, "a", func(context.Context, string) (chan int, error) { return nil, r.note("a", "", nil) })
		}, "cannot be stored", 0},
		"a map with struct keys": {func(ctx context.Context, r *tries) {
			type stock struct {
				Left map[struct{ Shelf, Bin int }]int
			}
			_, _ = idempotency.Step(ctx, "a", func(context.Context, string) (stock, error) {
				return stock{map[struct{ Shelf, Bin int }]int{{1, 2}: 3}}, r.note("a", "", nil)
			})
		}, "cannot be stored", 0},
		"a tag that JSON refuses": {func(ctx context.Context, r *tries) {
			type hold struct {
				Until time.Time `json:"until,format:unix"`
			}
			_, _ = idempotency.Step(ctx, "a", func(context.Context, string) (hold, error) { return hold{}, r.note("a", "", nil) })
		}, "cannot be stored", 0},
		"NaN":           {returning(math.NaN()), "cannot be stored", 1},
		"a large value": {returning(strings.Repeat("v", 65<<10)), "64 KiB", 1},
		"too many steps": {func(ctx context.Context, r *tries) {
			for i := range 200 {
				_, _ = r.step(ctx, fmt.Sprint(i))
			}
		}, "100 steps", 100},
		"a loop under one name": {func(ctx context.Context, r *tries) {
			for range 2 {
				_, _ = r.step(ctx, "pay")
			}
		}, "its own name", 1},
		"nested": {func(ctx context.Context, r *tries) {
			_, _ = idempotency.Step(ctx, "a", func(ctx context.Context, _ string) (string, error) { return r.step(ctx, "b") })
		}, "inside another", 0},
		"concurrent": {func(ctx context.Context, r *tries) {
			var steps sync.WaitGroup
			defer steps.Wait()
			steps.Go(func() {
				_, _ = idempotency.Step(ctx, "a", func(context.Context, string) (int, error) { time.Sleep(time.Second); return 0, errTimeout })
			})
			synctest.Wait()
			_, _ = r.step(ctx, "b")
		}, "one after another", 0},
	} {
		subtest(t, name, func(t *testing.T) {
			var r tries
			s := serve(t, resuming(func(ctx context.Context) error { tc.misuse(ctx, &r); return nil }))
			for range 2 {
				s.send("k").saying(tc.saying)
			}
			equal(t, "steps that ran", len(r.names), tc.ran)
		})
	}
}

func TestStepNeedsTheRule(t *testing.T) {
	bubble(t, func(t *testing.T) {
		var r tries
		s := serve(t, setup{handler: func(ctx context.Context, _ any, _ *testpb.Response) error {
			_, _ = r.step(ctx, "a")
			return nil
		}})
		s.send("k").failed(codes.Internal).saying("resumable: true")
		s.call(keyless(t), guardedMethod, &testpb.Request{ValidateOnly: true}).ran()
		r.want(t, "a")
		for _, rules := range []string{"missing_key: MISSING_KEY_DIGEST", runUnguarded, "transactional: true"} {
			_, err := idempotency.New(able{wrapped{s.store}}, idempotency.GlobalScope(), withRules(plainMethod, resumable+rules))
			contains(t, fmt.Sprint(err), "resumable cannot")
		}
	})
}

func TestCallsInsideAStep(t *testing.T) {
	type call func(method string, request any, options ...grpc.CallOption) error
	for name, tc := range map[string]struct {
		work func(key string, send call) error
		// Of two attempts whose step ends in work's error, which the handler marks Undone.
		keys, want string
		unfinished bool
	}{
		"an unannotated method gets the key": {func(_ string, send call) error { return errors.Join(send(plainMethod, book()), errLater) }, "aa", "ResourceExhausted", true},
		"so does a generate field": {func(_ string, send call) error {
			return errors.Join(send(generatedMethod, new(testpb.GeneratedRequest)), errLater)
		}, "aa", "ResourceExhausted", true},
		"NewKey gives way to it": {func(_ string, send call) error {
			return errors.Join(send(plainMethod, book(), idempotency.NewKey()), errLater)
		}, "aa", "ResourceExhausted", true},
		"a read gets none": {func(_ string, send call) error {
			return errors.Join(send(readMethod, new(testpb.KeyedRequest)), errLater)
		}, "--", "ResourceExhausted", false},
		"one method twice": {func(_ string, send call) error {
			return errors.Join(send(plainMethod, book()), send(plainMethod, book()))
		}, "aa", "Internal", true},
		"DeriveKey, undone": {func(_ string, send call) error {
			return errors.Join(send(plainMethod, book()), send(plainMethod, book(), idempotency.DeriveKey("more")))
		}, "abcd", "FailedPrecondition", false},
		"a number that holds the key, undone": {func(key string, send call) error {
			return send(keyedMethod, &testpb.KeyedRequest{PaymentNo: "p-" + key})
		}, "ab", "FailedPrecondition", false},
		"a business number cannot be undone": {func(_ string, send call) error {
			return send(keyedMethod, &testpb.KeyedRequest{PaymentNo: "p-1"})
		}, "a", "FailedPrecondition", true},
	} {
		subtest(t, name, func(t *testing.T) {
			bank, tap := serveBank(t, nil)
			s := serve(t, resuming(func(ctx context.Context) error {
				_, err := idempotency.Step(ctx, "pay", func(ctx context.Context, key string) (int, error) {
					return 0, tc.work(key, func(method string, request any, options ...grpc.CallOption) error {
						return bank.call(ctx, method, request, options...).err
					})
				})
				return idempotency.Undone(cmp.Or(err, errDeclined))
			}))
			for range 2 {
				equal(t, "IsUnfinished", idempotency.IsUnfinished(s.send("k").is(tc.want).err), tc.unfinished)
			}
			equal(t, "keys", tap.pattern(), tc.keys)
		})
	}
}

func TestResumableHandlerCallsOthersOnlyToReadOutsideSteps(t *testing.T) {
	bubble(t, func(t *testing.T) {
		bank, _ := serveBank(t, nil)
		s := serve(t, resuming(func(ctx context.Context) error {
			bank.call(ctx, readMethod, new(testpb.KeyedRequest)).ran()
			bank.call(ctx, plainMethod, book()).failed(codes.Internal)
			return nil
		}))
		s.send("k").failed(codes.Internal).saying("outside a step")
		bank.wantRuns(1)
	})
}

func TestOnlyACallThatNeverConnectedLeavesNoDoubt(t *testing.T) {
	for name, sentFirst := range map[string]bool{"never connected": false, "gRPC's retry found no connection": true} {
		subtest(t, name, func(t *testing.T) {
			var bank *server
			stop := func() { bank.grpc.Stop() }
			bank = serve(t, setup{scope: idempotency.GlobalScope(), dialOptions: retrying(), handler: func(context.Context, any, *testpb.Response) error {
				go stop()
				time.Sleep(time.Second)
				return nil
			}})
			if !sentFirst {
				stop()
			}
			s := serve(t, resuming(func(ctx context.Context) error {
				return idempotency.Undone(second(idempotency.Step(ctx, "pay", func(ctx context.Context, _ string) (int, error) {
					return 0, bank.call(ctx, guardedMethod, book()).err
				})))
			}))
			equal(t, "IsUnfinished", idempotency.IsUnfinished(s.send("k").failed(codes.Unavailable).err), sentFirst)
		})
	}
}

func TestParallelCallsToOneMethodNeedTheirOwnKeys(t *testing.T) {
	bubble(t, func(t *testing.T) {
		bank, _ := serveBank(t, taking(t, time.Second, nil))
		s := serve(t, resuming(func(ctx context.Context) error {
			return second(idempotency.Step(ctx, "pay", func(ctx context.Context, _ string) (int, error) {
				return len(together(2, func(int) reply { return bank.call(ctx, guardedMethod, book()) })), nil
			}))
		}))
		s.send("k").unfinished(codes.Internal).saying("DeriveKey")
	})
}

func TestOnceDoesNotBeginIfItsContextEndsDuringTheWrite(t *testing.T) {
	bubble(t, func(t *testing.T) {
		var r tries
		var s *server
		s = serve(t, resuming(func(ctx context.Context) error {
			_, _ = r.step(ctx, "reserve")
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			if s.runs.Load() == 1 {
				s.store.once(func(_ context.Context, apply func() error) error { cancel(); return apply() })
			}
			return second(r.once(ctx, "sms"))
		}))
		s.send("k").unfinished(codes.Canceled)
		s.send("k").ran()
		r.want(t, "reserve sms")
	})
}

func TestHTTPResendThatCannotConnectLeavesDoubt(t *testing.T) {
	t.Parallel()
	var bank *httptest.Server
	bank = httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost { // it charges, and dies
			_ = bank.Listener.Close()
			panic(http.ErrAbortHandler)
		}
	}))
	defer bank.Close()
	send := func(ctx context.Context, method, key string) (int, error) {
		request, _ := http.NewRequestWithContext(ctx, method, bank.URL, nil)
		request.Header.Set("Idempotency-Key", key)
		response, err := bank.Client().Do(request)
		if err != nil {
			return 0, err
		}
		return 0, response.Body.Close()
	}
	equal(t, "opening a connection", second(send(t.Context(), http.MethodGet, "")), nil)
	s := serve(t, resuming(func(ctx context.Context) error {
		_, err := idempotency.Step(ctx, "charge", func(ctx context.Context, key string) (int, error) { return send(ctx, http.MethodPost, key) })
		return idempotency.Undone(err)
	}))
	s.send("charged").unfinished(codes.Unknown)
	equal(t, "IsUnfinished with no connection at all", idempotency.IsUnfinished(s.send("never sent").failed(codes.Unknown).err), false)
}

func TestManyStepsThatOutlastTheirCallersAllFinish(t *testing.T) {
	bubble(t, func(t *testing.T) {
		s := serve(t, resuming(func(ctx context.Context) error {
			return second(idempotency.Step(ctx, "slow", func(ctx context.Context, _ string) (int, error) {
				select {
				case <-time.After(3 * time.Second):
				case <-ctx.Done():
				}
				return 1, ctx.Err()
			}))
		}))
		prints(t, together(50, func(i int) (r reply) {
			time.Sleep(time.Duration(i) * 20 * time.Millisecond)
			for range 60 {
				if r = s.call(within(t, keyed(t, fmt.Sprint(i)), time.Second), guardedMethod, book()); r.kind() == "DUPLICATE" {
					break
				}
			}
			return r
		}), "map[DUPLICATE:50]")
	})
}
