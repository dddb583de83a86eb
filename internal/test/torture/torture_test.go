package torture

import (
	"flag"
	"log"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
)

var (
	seed         = flag.Uint64("seed", 1, "decides the faults and the clients' choices")
	callCount    = flag.Int("calls", 5000, "the least number of calls, not counting those that check liveness")
	faultCount   = flag.Int("faults", 2*len(commonFaults), "the number of faults")
	replicaCount = flag.Int("replicas", 0, "run Redis with so many replicas under Sentinel, and add failovers to the faults")
	onlyFaults   = flag.String("only", "", "inflict only these kinds of fault, such as 'Redis restart,planned failover'")
)

const faultsPerRound = 3

func TestMain(m *testing.M) {
	if config := os.Getenv(serverVariable); config != "" {
		log.Fatal(serve(config))
	}
	goleak.VerifyTestMain(m)
}

func startWorkload(t *testing.T, flaw defect, replicas, workers int, patience time.Duration) *workload {
	return &workload{rig: startRig(t, flaw, replicas), random: rand.New(rand.NewPCG(*seed, 0)), workers: workers, patience: patience, book: newOrderBook()}
}

func (w *workload) history() history {
	entries, err := w.rig.ledger.entriesFrom(0)
	if err != nil {
		w.rig.t.Fatal(err)
	}
	return history{entries, w.calls, slices.Concat(w.stuck, w.inDoubt)}
}

func TestTorture(t *testing.T) {
	t.Parallel()
	if *callCount < 1 || *faultCount < 1 || *replicaCount < 0 {
		t.Fatal("-calls and -faults must be positive, and -replicas must not be negative")
	}
	kinds := commonFaults
	if *replicaCount > 0 {
		kinds = slices.Concat(kinds, failovers)
	}
	if *onlyFaults != "" {
		var err error
		if kinds, err = named(kinds, *onlyFaults); err != nil {
			t.Fatal(err)
		}
	}
	w := startWorkload(t, noDefect, *replicaCount, 96, time.Minute)
	w.endure(*callCount, slices.Collect(slices.Chunk(deal(*faultCount, kinds, w.random), faultsPerRound)))
}

func TestEachFailoverOnce(t *testing.T) {
	t.Parallel()
	startWorkload(t, noDefect, 2, 48, time.Minute).endure(4000, slices.Collect(slices.Chunk(failovers, 1)))
}

func (w *workload) endure(calls int, rounds [][]fault) {
	defer w.report() // even if a fault cannot be injected
	for _, faults := range rounds {
		if w.round(calls/len(rounds)+1, faults); len(w.stuck) > 0 {
			w.rig.t.Error("stopping early, since some keys are stuck")
			break
		}
	}
}

func (w *workload) report() {
	t, h := w.rig.t, w.history()
	plain, resumable, orders := map[answer]int{}, map[answer]int{}, map[opID]bool{}
	for _, c := range h.calls {
		if c.op.resumable() {
			resumable[c.answer]++
			orders[c.op] = true
		} else {
			plain[c.answer]++
		}
	}
	t.Logf("seed %d: %d calls, %d of them resumable, on %d keys, and %d more calls to check liveness",
		*seed, w.loadCalls, w.resumableCalls, w.ops.Load(), len(h.calls)-w.loadCalls)
	t.Logf("faults: %v", w.rig.inflicted)
	t.Logf("plain answers: %v", plain)
	t.Logf("resumable answers: %v", resumable)
	t.Logf("%d plain keys stay unknown after a kill or a failover", w.abandoned.Load())
	t.Logf("%d orders, of which %d stay unknown with their Once in doubt", len(orders), len(w.inDoubt))
	findings := h.check()
	for _, kind := range violations {
		t.Logf("%d %s", len(findings[kind]), kind)
		for _, finding := range findings[kind][:min(5, len(findings[kind]))] {
			t.Error(finding)
		}
	}
	for _, a := range []answer{response, duplicate, releasedError, keptError, noAnswer} {
		if plain[a] == 0 {
			t.Errorf("no plain call got %q, so the run proves too little", a)
		}
	}
	for _, a := range []answer{response, duplicate, declined, unfinished, panicError} {
		if resumable[a] == 0 {
			t.Errorf("no resumable call got %q, so the run proves too little", a)
		}
	}
}

func TestCheckerCatchesDefects(t *testing.T) {
	t.Parallel()
	for _, test := range []struct {
		flaw    defect
		provoke func(*workload)
		want    violation
	}{
		{swapNotAtomic, raceOnOneKey, doubleRun},
		{claimEndsWithLease, roundOf(kill), doubleRun},
		{claimReadsAsSuccess, roundOf(), falseDuplicate},
		{outcomesLost, roundOf(), neverAnswered},
		{callersShareScope, roundOf(), wrongCaller},
		{replicasIgnored, roundOf(plannedFailover), doubleRun},
		{journalForgotten, roundOf(), doubledEffect},
		{onceRunsAgain, retryOnceInDoubt, doubledEffect},
		{doubtReadsAsSuccess, roundOf(), missingEffect},
		{everyStepIsOnce, roundOf(), neverFinished},
	} {
		t.Run(string(test.flaw), func(t *testing.T) {
			t.Parallel()
			replicas := 0
			if test.flaw == replicasIgnored {
				replicas = 1
			}
			w := startWorkload(t, test.flaw, replicas, 16, 2*lease)
			// A busy machine refuses most calls, so it may take several tries.
			for deadline := time.Now().Add(3 * time.Minute); time.Now().Before(deadline); {
				test.provoke(w)
				if found := w.history().check()[test.want]; len(found) > 0 {
					t.Logf("%d %s in %d calls", len(found), test.want, len(w.calls))
					return
				}
			}
			t.Errorf("found no %s in %d calls", test.want, len(w.calls))
		})
	}
}

func roundOf(faults ...fault) func(*workload) {
	return func(w *workload) { w.round(300, faults) }
}

// newTrail starts on a new key, of an order or of a plain call.
func (w *workload) newTrail(resumable bool) *trail {
	for {
		if op := opID(w.ops.Add(1) - 1); op.resumable() == resumable {
			return &trail{op: op}
		}
	}
}

// raceOnOneKey sends a new key to every server at once.
func raceOnOneKey(w *workload) {
	t := w.newTrail(false)
	var rivals sync.WaitGroup
	for server := range serverCount {
		rivals.Go(func() { w.try(t, plan{ending: succeeded, server: server, timeout: time.Minute}) })
	}
	rivals.Wait()
}

// retryOnceInDoubt loses the reply to an order's Once, and retries the order.
func retryOnceInDoubt(w *workload) {
	t := w.newTrail(true)
	for range 2 {
		w.try(t, plan{at: texted, mishap: lostReply, timeout: time.Minute})
	}
}
