package wire

import (
	"strings"
	"testing"
)

func FuzzKey(f *testing.F) {
	for _, seed := range []string{"", `"`, `""`, " k ", `"k"`, `" k"`, "\tk\xff"} {
		f.Add(seed, "k")
	}
	f.Fuzz(func(t *testing.T, a, b string) {
		keyA, errA := Key(KeyEntry, []string{a})
		keyB, errB := Key(KeyEntry, []string{b})
		if errA != nil || errB != nil || !strings.Contains(a, keyA) {
			t.Fatalf("one value gave %q, %v, %v", keyA, errA, errB)
		}
		if both, err := Key(KeyEntry, []string{a, b}); (err == nil) != (keyA == keyB) || err == nil && both != keyA {
			t.Fatalf("%q and %q gave %q, %v", a, b, both, err)
		}
		if quoted, _ := Key(KeyEntry, []string{` "` + a + `" `}); quoted != a {
			t.Fatalf("%q came out of its quotes as %q", a, quoted)
		}
		if binary, _ := Key("key-bin", []string{a}); binary != a {
			t.Fatalf("the binary key %q became %q", a, binary)
		}
	})
}
