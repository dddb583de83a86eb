package idempotency_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/test/testpb"
	pb "github.com/idempotency/idempotency/proto/idempotency/v1"
)

// away makes each of a server's store operations take a round trip.
func away(s *server, trip time.Duration) {
	s.store.inject(func(_ context.Context, apply func() error) error {
		time.Sleep(trip / 2)
		defer time.Sleep(trip / 2)
		return apply()
	})
}

func TestServersShareALockEvenly(t *testing.T) {
	const near = 200 * time.Microsecond
	for _, test := range []struct {
		turn        time.Duration
		trips       []time.Duration // one for each server
		least, most float64
	}{
		{100 * time.Millisecond, []time.Duration{near, near}, 0.45, 0.55},
		{100 * time.Millisecond, []time.Duration{near, near, near}, 0.25, 0.4},
		{time.Millisecond, []time.Duration{near, near, near}, 0.25, 0.4},
		{20 * time.Millisecond, []time.Duration{near, time.Millisecond, 5 * time.Millisecond}, 0.25, 0.4},
	} {
		subtest(t, fmt.Sprint(test.turn, test.trips), func(t *testing.T) {
			var inside, turns atomic.Int64
			c := setup{store: idempotency.NewMemoryStore(), handler: func(context.Context, any, *testpb.Response) error {
				defer inside.Add(-1)
				equal(t, "handlers at once", inside.Add(1), 1)
				time.Sleep(test.turn)
				return nil
			}}
			var servers []*server
			var callers sync.WaitGroup
			start := time.Now()
			for _, trip := range test.trips {
				s := serve(t, c)
				away(s, trip)
				servers = append(servers, s)
				for range 2 {
					callers.Go(func() {
						for turns.Add(1) <= 200 {
							s.call(keyless(t), lockedMethod, transfer("a", "")).ran()
						}
					})
				}
			}
			callers.Wait()
			for i, s := range servers {
				share := float64(s.runs.Load()) / 200
				if t.Logf("server %d had %.0f%% of the turns, which took %v each", i, 100*share, time.Since(start)/200); share < test.least || share > test.most {
					t.Errorf("want from %v to %v", test.least, test.most)
				}
			}
		})
	}
}

func TestWaitersGetALockInTheOrderOfTheirArrival(t *testing.T) {
	bubble(t, func(t *testing.T) {
		order := make(chan string, 9)
		c := setup{store: idempotency.NewMemoryStore(), handler: func(_ context.Context, request any, _ *testpb.Response) error {
			order <- request.(*testpb.LockedRequest).GetTo()
			time.Sleep(200 * time.Millisecond)
			return nil
		}}
		servers := []*server{serve(t, c), serve(t, c), serve(t, c)}
		for i, on := range []int{0, 0, 1, 0, 2, 2, 1, 0, 2} {
			servers[on].begin(keyless(t), lockedMethod, transfer("a", fmt.Sprint("z", i)))
			time.Sleep(time.Millisecond)
		}
		for i := range 9 {
			equal(t, "the next holder", <-order, fmt.Sprint("z", i))
		}
	})
}

func TestAWaiterThatIsGoneHoldsNobodyUpForLong(t *testing.T) {
	for name, test := range map[string]struct {
		end   func(s *server, leave context.CancelFunc)
		delay time.Duration
	}{
		"its server dies":   {func(s *server, _ context.CancelFunc) { s.store.fail() }, 300 * time.Millisecond},
		"its caller leaves": {func(_ *server, leave context.CancelFunc) { leave() }, 0},
	} {
		subtest(t, name, func(t *testing.T) {
			a, b := servePair(t, setup{handler: firstRun(taking(t, time.Second, nil))}, setup{})
			holder := a.begin(keyless(t), lockedMethod, transfer("a", ""))
			ctx, leave := context.WithCancel(keyless(t))
			defer leave()
			b.begin(ctx, lockedMethod, transfer("a", ""))
			time.Sleep(time.Second - time.Millisecond)
			test.end(b, leave)
			<-holder
			if took := a.call(keyless(t), lockedMethod, transfer("a", "")).ran().took; took > test.delay {
				t.Errorf("the free lock took %v", took)
			}
		})
	}
}

func TestAFreeLockCostsNoRoundTripOnTheWayIn(t *testing.T) {
	bubble(t, func(t *testing.T) {
		const trip = time.Second / 10
		var start time.Time
		var fences []int64
		s := serve(t, setup{handler: func(ctx context.Context, _ any, _ *testpb.Response) error {
			equal(t, "the time to the handler", time.Since(start), trip)
			fence, _ := idempotency.Fence(ctx, "account", "a")
			equal(t, "that the fence is the store's clock", fence >= start.UnixMicro(), true)
			fences = append(fences, fence)
			return nil
		}})
		away(s, trip)
		// A new lock, a released one, and one whose record has expired.
		for i, pause := range []time.Duration{0, time.Second, time.Hour} {
			time.Sleep(pause)
			start = time.Now()
			s.call(keyed(t, fmt.Sprint(i)), lockedMethod, transfer("a", "")).ran().after(3 * trip)
		}
		equal(t, "that the fences rise", fences[0] < fences[1] && fences[1] < fences[2], true)
	})
}

func TestALockThatAnotherServerFreedCostsOneRoundTripOnceNobodyCanBeWaiting(t *testing.T) {
	const trip = 10 * time.Millisecond
	for pause, want := range map[time.Duration]time.Duration{0: 5 * trip, time.Second: 4 * trip} {
		subtest(t, pause.String(), func(t *testing.T) {
			var fences []int64
			noting := setup{handler: func(ctx context.Context, _ any, _ *testpb.Response) error {
				fence, _ := idempotency.Fence(ctx, "account", "a")
				fences = append(fences, fence)
				return nil
			}}
			a, b := servePair(t, noting, noting)
			a.call(keyed(t, "first"), lockedMethod, transfer("a", "")).ran()
			time.Sleep(pause)
			away(b, trip)
			b.call(keyed(t, "second"), lockedMethod, transfer("a", "")).ran().after(want)
			equal(t, "that the fences rise", fences[0] < fences[1], true)
		})
	}
}

// The first call asks for its lock late, when its duplicate has taken that alongside the key.
func TestADuplicateDoesNotKeepTheLockFromTheCallThatItWaitsFor(t *testing.T) {
	bubble(t, func(t *testing.T) {
		a, b := servePair(t, setup{}, setup{})
		holder := serve(t, setup{store: a.store.Store, handler: taking(t, time.Second, nil)}).begin(keyless(t), lockedMethod, transfer("a", ""))
		first := a.begin(keyed(t, "k"), lockedMethod, transfer("a", ""))
		time.Sleep(time.Second - 20*time.Millisecond)
		away(a, 100*time.Millisecond)
		<-holder
		time.Sleep(time.Millisecond)
		b.call(keyed(t, "k"), lockedMethod, transfer("a", "")).refused("DUPLICATE")
		(<-first).ran()
		b.call(keyless(t), lockedMethod, transfer("a", "")).ran().after(0)
	})
}

// die cuts s off from the store until its leases have lapsed.
func die(s *server) {
	s.store.fail()
	time.Sleep(defaultLease + time.Second)
}

func TestCallsThatDieWaitingForALockLeaveTheirKeysFree(t *testing.T) {
	bubble(t, func(t *testing.T) {
		a, b := servePair(t, setup{handler: hanging(t)}, setup{})
		for i := range 200 {
			a.begin(keyed(t, fmt.Sprint(i)), lockedMethod, transfer("a", ""))
		}
		die(a)
		prints(t, together(200, func(i int) reply {
			return b.call(keyed(t, fmt.Sprint(i)), lockedMethod, transfer("a", ""))
		}), "map[OUTCOME_UNKNOWN:1 ran:199]")
	})
}

func TestACallThatWaitedAndThenRanIsNotFreedByACrash(t *testing.T) {
	bubble(t, func(t *testing.T) {
		a, b := servePair(t, setup{handler: hanging(t)}, setup{handler: taking(t, time.Second, nil)})
		b.begin(keyless(t), lockedMethod, transfer("a", ""))
		a.begin(keyed(t, "k"), lockedMethod, transfer("a", ""))
		time.Sleep(2 * time.Second)
		a.wantRuns(1)
		die(a)
		b.call(keyed(t, "k"), lockedMethod, transfer("a", "")).refused("OUTCOME_UNKNOWN")
	})
}

func TestACallThatCannotSayThatItStartsDoesNotRun(t *testing.T) {
	bubble(t, func(t *testing.T) {
		a, b := servePair(t, setup{}, setup{handler: firstRun(taking(t, time.Second, nil))})
		b.begin(keyless(t), lockedMethod, transfer("a", ""))
		waiter := a.begin(keyed(t, "k"), lockedMethod, transfer("a", ""))
		time.Sleep(time.Second - time.Millisecond)
		// The next writes take the lock, end the reservation and start the call.
		before := a.store.writes.Load()
		a.store.inject(func(_ context.Context, apply func() error) error {
			if a.store.writes.Load() == before+3 {
				return errStore
			}
			return apply()
		})
		(<-waiter).refused("STORE_UNAVAILABLE")
		a.wantRuns(0)
		b.call(keyed(t, "k"), lockedMethod, transfer("a", "")).ran().after(0)
	})
}

func TestATakeoverThatDiesWaitingForALockStaysAbandoned(t *testing.T) {
	bubble(t, func(t *testing.T) {
		first, strict := servePair(t, setup{handler: hanging(t)}, setup{handler: firstRun(taking(t, time.Second, nil))})
		taker := serve(t, setup{store: first.store.Store, options: options(withRules(lockedMethod, "on_abandoned: ON_ABANDONED_RUN_AGAIN"))})
		first.begin(keyed(t, "k"), lockedMethod, transfer("a", ""))
		die(first)
		strict.begin(keyless(t), lockedMethod, transfer("a", ""))
		taker.begin(keyed(t, "k"), lockedMethod, transfer("a", ""))
		die(taker)
		strict.call(keyed(t, "k"), lockedMethod, transfer("a", "")).refused("OUTCOME_UNKNOWN")
	})
}

func TestAResumedCallThatDiesWaitingForALockKeepsItsSteps(t *testing.T) {
	bubble(t, func(t *testing.T) {
		var effects atomic.Int64
		resumable := func(then handler) setup {
			return setup{options: options(withRules(lockedMethod, "resumable: true")), handler: func(ctx context.Context, request any, response *testpb.Response) error {
				_, err := idempotency.Once(ctx, "effect", func(context.Context) (int64, error) { return effects.Add(1), nil })
				equal(t, "the step's error", err, nil)
				return then(ctx, request, response)
			}}
		}
		a, b := servePair(t, resumable(failing(errStore)), resumable(failing(nil)))
		a.call(keyed(t, "k"), lockedMethod, transfer("a", ""))
		serve(t, setup{store: a.store.Store, handler: taking(t, time.Second, nil)}).begin(keyless(t), lockedMethod, transfer("a", ""))
		a.begin(keyed(t, "k"), lockedMethod, transfer("a", ""))
		die(a)
		b.call(keyed(t, "k"), lockedMethod, transfer("a", "")).ran()
		equal(t, "effects", effects.Load(), 1)
	})
}

func TestATokenSurvivesACallThatDiesWaitingForALock(t *testing.T) {
	bubble(t, func(t *testing.T) {
		c := setup{options: options(withRules(lockedMethod, "token: true"))}
		a, b := servePair(t, c, c)
		issued, err := pb.NewTokenServiceClient(a.conn).IssueToken(keyless(t), &pb.IssueTokenRequest{Method: lockedMethod})
		equal(t, "issuing", err, nil)
		serve(t, setup{store: a.store.Store, handler: taking(t, time.Second, nil)}).begin(keyless(t), lockedMethod, transfer("a", ""))
		a.begin(keyed(t, issued.GetToken()), lockedMethod, transfer("a", ""))
		die(a)
		b.call(keyed(t, issued.GetToken()), lockedMethod, transfer("a", "")).ran()
		b.call(keyed(t, issued.GetToken()), lockedMethod, transfer("a", "")).refused("DUPLICATE")
	})
}

// The first release reads only format 1, and locks an id as it is spelt.
func TestAContendedLockIsStoredAsTheFirstReleaseExpects(t *testing.T) {
	bubble(t, func(t *testing.T) {
		const upper = "6F9619FF-8B86-D011-B42D-00C04FC964FF"
		a, b := servePair(t, setup{handler: taking(t, time.Second, nil)}, setup{})
		a.begin(keyed(t, "a"), lockedMethod, transfer(upper, ""))
		waiter := b.begin(keyed(t, "b"), lockedMethod, transfer(upper, ""))
		want := func(status record.Status) {
			id := record.Identify(record.KindLock, "", "lock", "account", upper)
			entry, _ := a.store.Get(t.Context(), id.Name())
			found := record.Read(entry)
			equal(t, "the status", found.Status, status)
			equal(t, "the format", found.Value[0], 1)
			equal(t, "the fingerprint", found.Fingerprint, record.Fingerprint{})
		}
		want(record.StatusRunning)
		(<-waiter).ran()
		want(record.StatusReleased)
	})
}

func TestAUUIDIsOneResourceInEitherCase(t *testing.T) {
	bubble(t, func(t *testing.T) {
		const lower = "6f9619ff-8b86-d011-b42d-00c04fc964ff"
		upper := strings.ToUpper(lower)
		a, b := servePair(t, setup{handler: func(ctx context.Context, request any, response *testpb.Response) error {
			one, held := idempotency.Fence(ctx, "account", lower)
			other, _ := idempotency.Fence(ctx, "account", upper)
			equal(t, "one fence under both spellings", held && one == other, true)
			return hanging(t)(ctx, request, response)
		}}, setup{})
		a.begin(keyless(t), lockedMethod, transfer(upper, "Ab"))
		for _, id := range []string{lower, upper, "6F" + lower[2:]} {
			b.call(keyless(t), lockedMethod, transfer(id, "")).refused("RESOURCE_BUSY")
		}
		b.call(keyless(t), lockedMethod, transfer("ab", "")).ran() // other ids keep their case
	})
}
