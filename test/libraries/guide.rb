# frozen_string_literal: true

# The recipes under test are read from the guide, so that they cannot drift apart.
module Guide
  TEXT = File.read(File.expand_path("../../docs/guide.md", __dir__), encoding: "UTF-8")

  # The Ruby block that is the `number`th under a heading.
  def self.code(heading, number = 1)
    section = TEXT[/^#+ #{Regexp.escape(heading)}\n(.*?)(?=^##+ |\z)/m, 1] or raise KeyError, "The guide has no heading #{heading.dump}"
    section.scan(/^```ruby\n(.*?)^```$/m).fetch(number - 1).first
  end

  # Only for a test that has a process to itself.
  def self.run(heading, ...) = TOPLEVEL_BINDING.eval(code(heading, ...), heading)
end
