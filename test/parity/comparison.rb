# frozen_string_literal: true

require "etc"
require_relative "suite"

# Runs suites in threads and in fibers, which are scheduled ones or light threads, and compares their results by name.
class Comparison
  Pair = Struct.new(:name, :thread, :fiber) do
    def same? = thread&.outcome == fiber&.outcome
    def to_s = "#{name}\n#{%i[thread fiber].map { "    #{_1}: #{summary(self[_1])}" }.join("\n")}"
    def summary(result) = result ? [result.outcome, result.detail&.gsub(/\s+/, " ")].compact.join(", ") : "not run"
  end

  SIDES = { fiber: "scheduled fiber", light: "light thread" }.freeze

  # `accepted` gives the fiber's outcome for each test that may differ.
  def initialize(suites, accepted, side: :fiber, out: $stdout)
    @side = side
    @suites = suites
    @accepted = accepted
    @out = out
    @verdicts = Hash.new { |hash, verdict| hash[verdict] = [] }
    @problems = []
    @lock = Thread::Mutex.new
  end

  # Most of the tests' time is spent waiting, so each core gets both sides of a suite.
  def run
    queue = Thread::Queue.new(@suites).close
    Array.new(Etc.nprocessors) { Thread.new { while (suite = queue.pop) do compare(suite) end } }.each(&:join)
    report
    @problems.empty? && @verdicts[:different].empty?
  end

  def names(verdict) = @verdicts[verdict].map(&:name).sort

  private

  def accepted?(pair) = pair.fiber && @accepted[pair.name] == pair.fiber.outcome

  def pairs(suite, **)
    hanging = { thread: [], @side => @accepted.keys.select { @accepted[_1] == "hang" } }
    threads, fibers = hanging.map { |side, names| Thread.new { suite.run(side, hanging: names, **) } }.map(&:value)
    (threads.keys | fibers.keys).to_h { [_1, Pair.new(_1, threads[_1], fibers[_1])] }
  end

  def compare(suite)
    started = Time.now
    first = pairs(suite)
    suspects = first.values.reject { _1.same? || accepted?(_1) }.map(&:name)
    only = suspects if suspects.none? { _1.end_with?(Suite::WHOLE) }
    second = suspects.empty? ? {} : pairs(suite, only:)
    @lock.synchronize do
      first.each_value { @verdicts[verdict(_1, second[_1.name])] << _1 }
      audit(suite, first.values)
      @out.puts "#{suite.path}: #{first.size} tests, #{first.values.count { !_1.same? }} differ, #{(Time.now - started).round} s"
    end
  end

  # Neither luck nor a listing excuses a crash.
  def verdict(pair, rerun)
    return pair.thread.outcome.then { %w[pass skip].include?(_1) ? _1.to_sym : :broken } if pair.same?
    return :different if pair.fiber&.outcome == "crash"
    return :accepted if accepted?(pair)

    agreed = rerun ? rerun.same? && rerun.fiber.outcome != "crash" : pair.name.end_with?(Suite::WHOLE)
    agreed ? :flaky : :different
  end

  # Two sides that ran nothing, or ran in the same place, would agree as well.
  def audit(suite, pairs)
    @problems << "#{suite.path}: no test ran" if pairs.none? { _1.thread&.place }
    pairs.each do |pair|
      @problems << "cut short on both sides: #{pair}" if pair.same? && pair.name.end_with?(Suite::WHOLE)
      { "thread" => pair.thread, @side.to_s => pair.fiber }.each do |side, result|
        @problems << "#{pair.name} did not run in a #{side}" if result&.outcome == "pass" && result.place != side
      end
    end
  end

  def report
    list("Fail on both sides", @verdicts[:broken].map { "#{_1.name} (#{_1.thread.outcome})" }.sort)
    list("Differed, but not when run again", @verdicts[:flaky].sort_by(&:name))
    list("DIFFERENT", @verdicts[:different].sort_by(&:name))
    list("Listed, but the same on both sides", @accepted.keys & (names(:pass) + names(:broken)))
    list("PROBLEMS", @problems)
    fibers = @verdicts.values.flatten(1).filter_map(&:fiber).select { _1.place == @side.to_s }
    @out.puts "", "#{fibers.size} bodies ran in a #{SIDES.fetch(@side)}, and #{fibers.count { _1.switches&.positive? }} of those parked."
    totals = { pass: "pass", skip: "skipped", broken: "fail on both sides", flaky: "flaky", accepted: "listed differences", different: "new differences" }
    @out.puts totals.map { |verdict, label| "#{@verdicts[verdict].size} #{label}" }.join(", ")
  end

  def list(title, items)
    @out.puts ["", "#{title}:", *items.map { "  #{_1}" }] unless items.empty?
  end
end
