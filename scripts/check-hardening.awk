# SPDX-License-Identifier: GPL-2.0
# For check-hardening. It reads objdump's symbols and relocations, then its disassembly.
# A place is a section's name and an offset in it.

function hex(text,    value, i) {
	sub(/^0x/, "", text)
	for (i = 1; i <= length(text); i++)
		value = value * 16 + index("0123456789abcdef", substr(text, i, 1)) - 1
	return value + 0
}

# The place that a relocation's "symbol+addend" names.
function target(value,    addend) {
	if (match(value, /[+-]0x[0-9a-f]+$/)) {
		addend = hex(substr(value, RSTART + 1)) * (substr(value, RSTART, 1) == "-" ? -1 : 1)
		value = substr(value, 1, RSTART - 1)
	}
	return value in home ? home[value] SUBSEP (offset[value] + addend) : value SUBSEP (addend + 0)
}

function lack(what) {
	if (!faults[what]++)
		first[what] = name
}

function end_function() {
	if (name == "")
		return
	if (rule["orc"] && grows && !described)
		lack("unwind data")
	if (rule["frame"] && rule["x86"] && calls && !framed && name !~ /\.cold/)
		lack("frame pointers")
	if (rule["pac"] && saves_return && !signs)
		lack("signed return addresses")
	if (rule["scs"] && saves_return && !shadows)
		lack("a shadow call stack")
	name = ""
	grows = described = calls = framed = saves_return = signs = shadows = 0
}

# A branch is judged once its relocation, on the next line, has been seen.
function end_branch() {
	if (indirect && rule["retpoline"])
		lack("retpolines")
	indirect = 0
}

function x86(text) {
	if (bare && rule["sls"] && text !~ /^int3/)
		lack("straight-line speculation traps")
	bare = text ~ /^(repz )?ret/ || text ~ /^(notrack )?jmpq? +\*/
	if (text ~ /^(repz )?ret/ && rule["rethunk"])
		lack("return thunks")
	indirect = text ~ /^(notrack )?(call|jmp)q? +\*/
	if (text ~ /%([xyz]?mm[0-9]|st)/)
		lack("freedom from vector registers")
	if (text ~ /-0x[0-9a-f]+\(%rsp\)/ && text !~ /^(lea|lock add)/)
		lack("freedom from the red zone")
	if (entering && rule["ibt"] && (place in taken) && text !~ /^endbr64/)
		lack("IBT landing pads")
	# The kernel overwrites the landing pads in objtool's list.
	if (entering && rule["ibt"] && (place in taken) && (".ibt_endbr_seal", place) in listed)
		lack("unsealed IBT landing pads")
	grows = grows || text ~ /^push/
	calls = calls || (text ~ /^call/ && !entering && !fentry)
	fentry = entering && text ~ /^endbr64/
	framed = framed || text ~ /^movq? +%rsp, ?%rbp/
}

function arm64(text) {
	if (text ~ /^[a-z0-9.]+ +\{? ?[vqdsz][0-9]+[.,]/)
		lack("freedom from vector registers")
	if (entering && rule["bti"] && (place in taken) && text !~ /^(bti|paciasp)/)
		lack("BTI landing pads")
	saves_return = saves_return || text ~ /^st[pr] .*x30.*\[sp/
	signs = signs || text ~ /^paciasp/
	shadows = shadows || text ~ /^str +x30, \[x18\]/
}

BEGIN {
	split(wanted, list, " ")
	for (i in list)
		rule[list[i]] = 1
}

/^SYMBOL TABLE/ { part = "symbols"; next }
/^RELOCATION RECORDS FOR/ { part = "relocations"; table = substr($4, 2, length($4) - 3); next }
/^Disassembly of section/ {
	end_branch()
	end_function()
	section = substr($4, 1, length($4) - 1)
	# Other sections hold templates, which the kernel patches or never runs in place.
	part = section ~ /^\.(init\.|exit\.)?l?text/ ? "code" : ""
	nops = -1
	next
}

part == "symbols" && substr($0, 24, 1) == "F" {
	split(substr($0, 26), words, /[ \t]+/)
	home[$NF] = words[1]
	offset[$NF] = hex($1)
	if ($NF !~ /^__(pfx|cfi)_/)
		starts[words[1], hex($1)] = $NF
	# The kernel calls these two through pointers.
	if ($NF ~ /^(init|cleanup)_module$/)
		taken[words[1], hex($1)] = 1
}

part == "relocations" && $2 ~ /^R_/ {
	if (table ~ /^\.(ibt_endbr_seal|orc_unwind_ip|return_sites|retpoline_sites)$/) {
		listed[table, target($3)] = 1
		tables[table] = 1
	} else if (table ~ /^\.(ro)?data|^\.l?text/ && $2 ~ /^R_(X86_64_(64|32S)|AARCH64_ABS64)$/) {
		taken[target($3)] = 1
	}
}

part == "code" && $2 ~ /^R_/ {
	if ($2 ~ /GOT/)
		lack("the kernel's code model")
	# The kernel turns these into direct calls.
	if ($3 ~ /^(pv_[a-z_]*ops|BUG_func)/)
		indirect = 0
	if ($3 ~ /^__x86_return_thunk/ && !((".return_sites", place) in listed))
		lack("objtool's list of returns")
	# Before Linux 5.16 there is no such list.
	if ($3 ~ /^__x86_indirect_thunk/ && ".retpoline_sites" in tables &&
	    !((".retpoline_sites", place) in listed))
		lack("objtool's list of retpolines")
	next
}

part == "code" && $1 ~ /^[0-9a-f]+:$/ {
	end_branch()
	at = hex(substr($1, 1, length($1) - 1))
	place = section SUBSEP at
	text = $0
	sub(/^ *[0-9a-f]+:[ \t]*/, "", text)
	sub(/[ \t]*(<|# ).*/, "", text)
	gsub(/\t/, " ", text)
	entering = place in starts
	if (entering) {
		end_function()
		name = starts[place]
		functions++
		if ((nops < 0 ? 0 : at - nops) < padding && name !~ /\.cold/)
			lack("padding for call depth tracking")
	}
	if (text !~ /^((cs|data16) )*nop|^xchg +%ax,%ax/)
		nops = -1
	else if (nops < 0)
		nops = at
	described = described || (".orc_unwind_ip", place) in listed
	if (rule["x86"])
		x86(text)
	if (rule["arm64"])
		arm64(text)
}

END {
	end_branch()
	end_function()
	if (!functions)
		lack("any code")
	for (what in faults)
		line = line (line == "" ? "" : ", ") what " (" faults[what] " places, first " first[what] ")"
	if (line != "") {
		print "error: " module " lacks " line "; build it with the kernel's C compiler and a rustc that Documentation/support.md lists"
		exit 1
	}
}
